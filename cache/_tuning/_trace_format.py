"""The trace file: segments that any number of processes append, each in one write.

    header    "MILLPOND-TRC", u16 format version, u16 kind of segment, u64 length with the header
    a note    a JSON array, padded with spaces to a multiple of 8 bytes
    events    u64 where in the file the segment was put, u64 a random name for the process,
              f64 Unix time at which the process began tracing; then 24-byte events, then zeros
    event     u64 start, u32 count, f32 extra, u32 tag, f32 seconds since the process began
    bursts    as a segment of events, but with 2,048-byte bursts, and unused bytes are 0xFF
    burst     reads of one file and one length in quick succession: an event with the nanoseconds
              between reads for its start, and with an extra of -1 if they are scattered; then a
              u64 start for each read

Integers are little-endian. A tag is the file offset of the note that the event is about, plus the
event's kind. That needs no table, so it holds across forks, and it limits a trace to 4 GiB.

    ["settings", {name: value}]
    ["object", key, url, size if known, block size if a prefix table sets it]
    ["object", key, url, size, block size, true]    the same object, for reads that may fetch pages
    ["topic", key]                            something that the store is asked about
    ["copy", key, bytes beside its files' own, bytes of all the local copies then in use]
    ["loop", [object note's offset, ...], [[bytes fetched ahead, bytes of window], ...]]
"""

import struct

MAGIC, FORMAT_VERSION = b"MILLPOND-TRC", 1
MAX_TRACE_BYTES = 2**32
HEADER = struct.Struct("<12sHHQ")
OWNER = struct.Struct("<QQd")
EVENT = struct.Struct("<QIfIf")
BURST_READS = 253
NOTE_SEGMENT, EVENT_SEGMENT, BURST_SEGMENT = 1, 2, 3
KIND_MASK = 7

READ = 1  # extra: from where the file has been read in order, or `start` again
MAP = 2  # a read that pins its blocks until the matching RELEASE, or the end of the process
RELEASE = 3
PREFETCH = 4
LOOP = 5
QUESTION = 6  # count: a hash of the answer's version; extra: seconds, if the store was asked
FETCH = 7  # start: bytes; count: microseconds to the first byte; extra: seconds in all
