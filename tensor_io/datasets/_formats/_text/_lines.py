"""Files with a record to each line that is not blank, and plain text as the simplest of them."""

from codecs import BOM_UTF8

import numpy as np

from .....fs._objects import Blob
from ...._errors import FormatError
from ...._validation import DamageError
from ..._shards import Buffer, Damage, Sample
from .._format import DatasetFormat
from .._packing import packing_of
from .._records import Framing, Scan, describe_foreign, record_opener

MAX_LINE_BYTES = 2**28
NOT_UTF8 = "it is not UTF-8 text; save the file as UTF-8"
BARE_RETURNS = "lines end in a bare carriage return; save the file with LF or CRLF line ends"
_TOO_LONG = "a line is longer than 256 MiB; write one record to a line"
_IS_FILLED = bytes(octet not in b" \t\r\n" for octet in range(256))
_MAY_START_BLANK = np.isin(np.arange(256), list(b" \t\r" + BOM_UTF8[:1]))


def scan_lines(data: Buffer, left: int) -> Scan:
    """A record is a line that is not blank, with the blank lines before it."""
    data = bytes(data) if isinstance(data, memoryview) else data
    rest = data.rfind(b"\n") + 1 if left else len(data)
    if len(data) - rest > MAX_LINE_BYTES:
        raise DamageError(_TOO_LONG)
    if not rest:
        return Scan([], 0, {})
    is_end = np.frombuffer(data, np.uint8, rest) == ord("\n")
    if is_end.all():
        return Scan([], rest, {})
    is_end[-1] = True
    stops = np.flatnonzero(is_end) + 1
    starts = np.concatenate(([0], stops[:-1]))
    firsts = np.frombuffer(data, np.uint8)[starts]
    if not _MAY_START_BLANK[firsts].any():
        return Scan(stops[firsts != ord("\n")], rest, {})
    # `cat` leaves byte-order marks in the middle of files too.
    is_filled = np.frombuffer(data.replace(BOM_UTF8, b"   ").translate(_IS_FILLED), bool, rest)
    return Scan(stops[np.logical_or.reduceat(is_filled, starts)], rest, {})


def find_line_start(blob: Blob, offset: int) -> int:
    reach = 2**14
    while offset:
        start = max(0, offset - reach)
        if (newline := blob.read(start, offset).rfind(b"\n")) >= 0:
            return start + newline + 1
        if reach > MAX_LINE_BYTES:
            raise FormatError(f"{blob.url}: {_TOO_LONG}")
        offset, reach = start, reach * 2
    return 0


def explain_bytes(record: bytes, format: str) -> str:
    """Why a record is not text."""
    return describe_foreign(record, format) if packing_of(record[:16]) else NOT_UTF8


def _decode(data: Buffer, start: int, stop: int) -> Sample | Damage:
    record = bytes(data[start:stop])
    first = record.rfind(b"\n", 0, -1) + 1
    line = record[first:].removesuffix(b"\n").removesuffix(b"\r")
    if b"\0" in line[:4]:  # UTF-16 with no mark
        return Damage(start + first, explain_bytes(line, "text"))
    if not record.endswith(b"\n") and b"\r" in line:
        return Damage(start + first, BARE_RETURNS)
    try:
        return {"text": line.removeprefix(BOM_UTF8).decode()}
    except UnicodeDecodeError:
        return Damage(start + first, explain_bytes(line, "text"))


TEXT = DatasetFormat(
    "text",
    suffixes=("txt", "text"),
    open_shard=record_opener("text", Framing(scan_lines, _decode, find_line_start)),
    takes_packing=True,
    is_everyday=True,
)
