"""What a format that is a stream of records has to say about itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .....fs._objects import Blob
from ...._validation import DamageError
from ..._shards import MAX_CHUNK_SAMPLES, Buffer, Chunk, Damage, Sample
from .._packing import packing_of

# After broken framing, how far to look for a sound record before reporting the stretch so far.
MAX_RESYNC_BYTES = 64 * 2**20
ONLY_ZEROS = "64 MiB of zeros follow, as after a failed copy"
_STEP_BYTES = 2**23


class Scan(NamedTuple):
    """The complete records in a buffer. They follow one another from its first byte."""

    stops: Sequence[int] | np.ndarray
    rest: int  # where the bytes that the next chunk needs begin
    damage: dict[int, Damage]  # by the record's place in `stops`
    overrun: str | None = None  # why nothing from `rest` to the end of the file can be read
    is_revised: bool = False  # the framing's `released` finds other records, even with no damage


class Framing(NamedTuple):
    """A record format. It sees bytes only, and its offsets count from the start of the buffer.

    `scan` raises DamageError where the rest of the file cannot be divided into records.
    """

    scan: Callable[[Buffer, int], Scan]  # (data, the most bytes that the file may have after it)
    decode: Callable[[Buffer, int, int], Sample | Damage] | None  # (data, start, stop)
    # The last record boundary at or before an offset, where that needs no scan from the start.
    find_start: Callable[[Blob, int], int] | None = None
    header_bytes: int = 0  # before the file's first record
    # In place of `decode`: (data, the records' bounds, their damage, the data's offset in the file)
    decode_all: Callable[[Buffer, np.ndarray, dict[int, Damage], int], Chunk] | None = None
    released: "Framing | None" = None  # release 0.1.0's, where that may find other records


def describe_foreign(data: Buffer, expected: str) -> str:
    """Why a file whose very first record is unreadable may be so."""
    if packing := packing_of(lead := bytes(data[:24])):
        suffix = packing.suffixes[0]
        advice = f'name it .{suffix} or pass format="{expected}.{suffix}"'
        return f"the file is {packing.name}-compressed; {advice}"
    return f"the file does not begin like {expected} data (it starts with {lead!r})"


def scan_in_steps(framing: Framing, data: Buffer, start: int, left: int) -> Scan:
    """Scans take several times their buffer's size in memory, and an unpacked one may be large."""
    view, step, count, is_revised = memoryview(data), _STEP_BYTES, 0, False
    stops: list[np.ndarray] = []
    damage: dict[int, Damage] = {}
    while True:
        stop = min(len(data), start + step)
        part = framing.scan(view[start:stop], left + len(data) - stop)
        damage |= {count + at: each.moved(start) for at, each in part.damage.items()}
        stops.append(np.asarray(part.stops, np.int64) + start)
        if (count := count + len(part.stops)) > MAX_CHUNK_SAMPLES:
            raise DamageError(
                f"4 MiB of it hold over {MAX_CHUNK_SAMPLES:,} records; store it uncompressed"
            )
        start, is_revised = start + part.rest, is_revised or part.is_revised
        if stop == len(data) or part.overrun:
            return Scan(np.concatenate(stops), start, damage, part.overrun, is_revised)
        step = _STEP_BYTES if part.rest else 2 * step
