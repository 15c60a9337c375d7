"""JSON Lines: one object to a line, in UTF-8."""

import codecs
import json

import numpy as np

from ....fs._objects import Blob
from ..._errors import FormatError
from .._shards import Buffer, Damage, Sample
from ._records import Framing, Scan, describe_foreign, record_format

MAX_LINE_BYTES = 2**28
_TOO_LONG = "a line is longer than 256 MiB; write one JSON object to a line"
_BLANK = b" \t\r\n" + codecs.BOM_UTF8  # `cat` leaves byte-order marks in the middle of files too
_decode_json = json.JSONDecoder().decode


def scan(data: Buffer, final: bool) -> Scan:
    """A record is a line that is not blank, with the blank lines before it."""
    data = bytes(data) if isinstance(data, memoryview) else data
    rest = len(data) if final else data.rfind(b"\n") + 1
    if len(data) - rest > MAX_LINE_BYTES:
        raise FormatError(_TOO_LONG)
    octets = np.frombuffer(data, np.uint8, rest)
    stops = np.flatnonzero(octets == ord("\n")) + 1
    if rest and octets[-1] != ord("\n"):
        stops = np.append(stops, rest)
    starts = np.concatenate(([0], stops))[:-1]
    filled = octets[starts] == ord("{")
    for line in np.flatnonzero(~filled & (octets[starts] != ord("\n"))).tolist():
        filled[line] = bool(data[starts[line] : stops[line]].strip(_BLANK))
    return Scan(stops[filled], rest, {})


def find_start(blob: Blob, offset: int) -> int:
    reach = 2**14
    while offset:
        start = max(0, offset - reach)
        if (newline := blob.read(start, offset).rfind(b"\n")) >= 0:
            return start + newline + 1
        if reach > MAX_LINE_BYTES:
            raise FormatError(f"{blob.url}: {_TOO_LONG}")
        offset, reach = start, reach * 2
    return 0


def decode(data: Buffer, start: int, stop: int) -> Sample | Damage:
    line = bytes(data[start:stop]).lstrip(_BLANK)
    try:
        sample = _decode_json(line.decode())
    except (ValueError, RecursionError) as cause:
        return Damage(stop - len(line), _explain(line, cause))
    if type(sample) is not dict:
        return Damage(stop - len(line), "the line is not a JSON object; write one object to a line")
    return sample


def _explain(line: bytes, cause: Exception) -> str:
    if line.startswith(b"\x1f\x8b"):
        return describe_foreign(line, "jsonl")
    if isinstance(cause, UnicodeDecodeError) or b"\0" in line[:4]:
        return "the line is not UTF-8 text; save the file as UTF-8"
    if not isinstance(cause, json.JSONDecodeError):
        return f"the line is nested too deeply or holds too long a number ({cause})"
    if cause.msg == "Extra data" and b"\r" in line.rstrip():
        return "lines end in a bare carriage return; save the file with LF or CRLF line ends"
    return f"the line is not one JSON object ({cause.msg}: character {cause.pos + 1})"


JSONL = record_format(Framing("jsonl", scan, decode, find_start), suffixes=("jsonl", "ndjson"))
