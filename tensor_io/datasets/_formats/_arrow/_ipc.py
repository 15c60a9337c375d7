"""Arrow IPC, as a stream (which `datasets` saves) or a file (Feather 2, which wraps a stream).

Each row is a record. A batch's first row spans its message, and its other rows take no bytes.
"""

import functools
import itertools
import re
from contextlib import suppress
from typing import Any

import numpy as np

from .....fs._objects import Blob
from ...._validation import DamageError
from ..._shards import MAX_CHUNK_SAMPLES, Buffer, Chunk, Damage, expansion_limit
from .._format import LEAD_BYTES, DatasetFormat, ShardOptions
from .._packing import read_start
from .._records import Framing, Scan, describe_foreign, record_opener
from ._messages import BATCH, DICTIONARY, END, MARKER, SCHEMA, dictionary_spans, read_message
from ._values import Segment, chunk_of, load_arrow

MAX_HEADER_BYTES = 2**28  # the schema and the dictionaries
_HEADER_TOO_LARGE = "its schema or dictionaries claim over 256 MiB, or more than the file has"
_FILE_MAGIC = b"ARROW1"
_CUT_SHORT = "the file ends in the middle of a batch"
_TOO_EXPANDED = (
    "it expands more than 256-fold and beyond 256 MiB, which is the limit; "
    "write it in smaller batches, without compression"
)
_match_file_start = re.compile(_FILE_MAGIC + rb"\0{2,58}").match


def _stream_start(lead: bytes) -> int:
    return start.end() if (start := _match_file_start(lead)) else 0


def _recognizes(lead: bytes) -> bool:
    if lead.startswith(_FILE_MAGIC + b"\0\0"):
        return True
    try:
        return bool(message := read_message(lead, 0)) and message.kind == SCHEMA
    except DamageError:
        return False


def _frame(blob: Blob, options: ShardOptions) -> Framing:
    """Each chunk is decoded as a stream of its own, behind the schema and the dictionaries."""
    start = _stream_start(lead := read_start(blob, options.packing, LEAD_BYTES))
    if lead.startswith(MARKER, start):
        schema = _leading_messages(blob, options, start, SCHEMA)
        start += len(schema)
    elif start:
        schema, start = _unframed_schema(read_start(blob, options.packing, 2**20), start)
    else:
        raise DamageError(describe_foreign(lead, "arrow"))
    has_dictionaries = "dictionary<" in _read_schema(schema)
    is_file, dictionaries = lead.startswith(_FILE_MAGIC), b""
    has_footer = is_file and not options.packing
    if has_dictionaries and has_footer:  # they may lie anywhere
        dictionaries = _listed_dictionaries(blob)
    elif has_dictionaries:
        dictionaries = _leading_messages(blob, options, start, DICTIONARY)
        start += len(dictionaries)
    _decoded_bytes(dictionaries, 0, len(dictionaries))
    scan = functools.partial(_scan, is_file=is_file, has_footer=has_footer)
    cut = functools.partial(_cut, schema + dictionaries)
    return Framing(scan, None, header_bytes=start, decode_all=cut)


def _leading_messages(blob: Blob, options: ShardOptions, start: int, kind: int) -> bytes:
    lead, position = read_start(blob, options.packing, length := start + LEAD_BYTES), start
    while not (message := read_message(lead, position)) or message.kind == kind:
        if message and message.stop <= len(lead):
            position = message.stop
        elif len(lead) < length:  # the file ends there
            break
        elif (length := max(2 * length, message.stop if message else 0)) <= MAX_HEADER_BYTES:
            lead = read_start(blob, options.packing, length)
        else:
            raise DamageError(_HEADER_TOO_LARGE)
    return lead[start:position]


def _listed_dictionaries(blob: Blob) -> bytes:
    stop = max(0, blob.size - 4 - len(_FILE_MAGIC))
    tail = blob.read(stop, blob.size)
    length = int.from_bytes(tail[:4], "little")
    if not tail.endswith(_FILE_MAGIC) or length > min(stop, MAX_HEADER_BYTES):
        raise DamageError("it does not end in an Arrow footer; write or copy it again")
    spans = dictionary_spans(blob.read(stop - length, stop))
    if not all(last <= stop for _, last in spans):
        raise DamageError("its footer puts a dictionary outside the file; write or copy it again")
    if sum(stop - start for start, stop in spans) > min(blob.size, MAX_HEADER_BYTES):
        raise DamageError(_HEADER_TOO_LARGE)
    return b"".join(blob.read(*span) for span in spans)


def _read_schema(header: bytes) -> str:
    arrow = load_arrow()
    try:
        return " ".join(f"{it.name} {it.type}" for it in arrow.ipc.open_stream(header).schema)
    except (OSError, UnicodeDecodeError, arrow.ArrowException) as cause:
        raise DamageError(f"its schema is damaged ({cause}); write or copy it again") from cause


def _unframed_schema(lead: bytes, start: int) -> tuple[bytes, int]:
    """Polars gives the schema no marker or length. Returns it as a message, and where it ends."""
    for marker in itertools.islice(re.finditer(MARKER, lead), 1000):
        description = lead[start : marker.start()]
        description += bytes(-len(description) % 8)
        message = MARKER + len(description).to_bytes(4, "little") + description
        with suppress(DamageError):
            if read_message(lead, marker.start()):
                _read_schema(message)
                return message, marker.start()
    raise DamageError("its schema is damaged; write or copy it again")


def _scan(data: Buffer, left: int, *, is_file: bool, has_footer: bool) -> Scan:
    stops, counts, position, decoded_bytes, fault = [], [], 0, 0, None
    rest = 0  # after the last rows; empty batches stay with the rows that follow them
    while not fault:
        try:
            message = read_message(data, position)
        except DamageError as cause:
            fault = f"{cause}, and the rest of the shard is lost"
            break
        if message is None or message.stop > len(data):
            is_cut = message.stop > len(data) + left if message else not left
            fault = _CUT_SHORT if is_cut and (position < len(data) or is_file) else None
            break
        if message.kind == END:
            if not is_file and message.stop < len(data):
                fault = "more follows the end of its stream (files cannot be joined with cat)"
            break
        if message.kind != BATCH and not (has_footer and message.kind == DICTIONARY):
            raise DamageError("its dictionaries change between batches; write it with them unified")
        decoded_bytes += message.decoded_bytes
        if decoded_bytes > expansion_limit(len(data)) or message.rows > MAX_CHUNK_SAMPLES:
            raise DamageError(_TOO_EXPANDED)
        position = message.stop
        if message.rows and message.kind == BATCH:
            stops.append(rest := position)
            counts.append(message.rows)
    if sum(counts) > MAX_CHUNK_SAMPLES:
        raise DamageError(_TOO_EXPANDED)
    found = np.repeat(np.array(stops, np.int64), counts)
    if left:
        return Scan(found, rest, {}, fault)
    if fault:
        return Scan(np.append(found, len(data)), len(data), {len(found): Damage(rest, fault)})
    return Scan(found, len(data), {})


def _cut(
    header: bytes, data: Buffer, bounds: np.ndarray, damage: dict[int, Damage], base: int
) -> Chunk:
    arrow, sound = load_arrow(), len(bounds) - 1 - len(damage)  # only the last can be damaged
    start, stop = int(bounds[0]), int(bounds[sound])
    segments: list[Segment] = []
    row, held, reason = 0, 0, "it has fewer rows than its index"
    try:
        held = _decoded_bytes(data, start, stop)
        for batch in arrow.ipc.open_stream(b"".join((header, data[start:stop]))):
            batch.validate(full=True)  # or a bad offset would be followed
            if 0 < len(batch) <= sound - row:
                segments.append((len(batch), batch, base + int(bounds[row])))
                row += len(batch)
    except MemoryError:
        raise
    except (DamageError, OSError, UnicodeDecodeError, arrow.ArrowException) as cause:
        reason = f"a batch cannot be decoded ({cause})"
    largest = max((_largest_shared_value(batch) for _, batch, _ in segments), default=0)
    if row < sound:
        segments.append((sound - row, Damage(base + int(bounds[row]), reason), 0))
    segments += [(1, each.moved(base), 0) for each in damage.values()]
    return chunk_of(segments, expanded_bytes=held)._replace(sample_bytes=largest)


def _decoded_bytes(data: Buffer, start: int, stop: int) -> int:
    """Checked here too, since an index takes the scan's place."""
    position, total = start, 0
    while position < stop and (message := read_message(data, position)):
        position, total = message.stop, total + message.decoded_bytes
    if position != stop:
        raise DamageError("its batches are not where its index has them")
    if total > expansion_limit(len(data)):
        raise DamageError(_TOO_EXPANDED)
    return total


def _largest_shared_value(batch: Any) -> int:
    """Many rows may point at one string, of which each gets its own copy in Python."""
    types, sizes = load_arrow().types, [0]
    for column in batch.columns:
        if types.is_dictionary(column.type):
            sizes.append(
                column.dictionary.get_total_buffer_size() // max(1, len(column.dictionary))
            )
        elif str(column.type).endswith("_view") and len(column):
            sizes.append(int(np.frombuffer(column.buffers()[1], "<i4", 4 * len(column))[::4].max()))
    return sum(sizes)


ARROW = DatasetFormat(
    "arrow",
    suffixes=("arrow", "arrows", "feather", "ipc"),
    open_shard=record_opener("arrow", _frame),
    recognizes=_recognizes,
    load_libraries=load_arrow,
    takes_packing=True,
)
