"""JSON objects: one to a line, or in an array."""

import functools
import json
import re
from codecs import BOM_UTF8

from .....fs._objects import Blob
from ...._validation import DamageError
from ..._shards import Buffer, Damage, Sample
from .._format import LEAD_BYTES, DatasetFormat, ShardOptions
from .._packing import read_start
from .._records import Framing, Scan, record_opener
from ._lines import BARE_RETURNS, explain_bytes, find_line_start, scan_lines

MAX_VALUES = 10_000_000  # in one record; as Python objects they take up to 30 times their text
MAX_ITEM_BYTES = 2**26
MAX_DEPTH = 64  # of objects within an array's item

_BLANK = b" \t\r\n" + BOM_UTF8
_SPACE = rb"[ \t\r\n\xef\xbb\xbf]*+"
_SEPARATOR = rb"%s(?:,|\[|\]%s\[)?%s" % (3 * (_SPACE,))
_decode_json = json.JSONDecoder().decode
_match_separator = re.compile(_SEPARATOR).match
_match_array = re.compile(rb"%s\[%s(\{|\]%s\Z)" % (3 * (_SPACE,))).match
_match_ending = re.compile(rb"%s[\[,]?%s(\]?)%s\Z" % (3 * (_SPACE,))).match


def _parse(text: bytes, offset: int, unit: str) -> Sample | Damage:
    if len(text) > MAX_VALUES and sum(map(text.count, b",[{")) > MAX_VALUES:
        return Damage(offset, f"the {unit} holds over {MAX_VALUES:,} values, which is the limit")
    try:
        sample = _decode_json(text.decode())
    except (ValueError, RecursionError) as cause:
        return Damage(offset, _explain(text, cause, unit))
    if type(sample) is not dict:
        return Damage(offset, "the line is not a JSON object; write one object to a line")
    return sample


def _explain(text: bytes, cause: Exception, unit: str) -> str:
    if isinstance(cause, UnicodeDecodeError) or b"\0" in text[:4]:
        return explain_bytes(text, "json")
    if not isinstance(cause, json.JSONDecodeError):
        return f"the {unit} is nested too deeply or holds too long a number ({cause})"
    if cause.msg == "Extra data" and b"\r" in text.rstrip():
        return BARE_RETURNS
    return f"the {unit} is not one JSON object ({cause.msg}: character {cause.pos + 1})"


def _decode_line(data: Buffer, start: int, stop: int) -> Sample | Damage:
    line = bytes(data[start:stop]).lstrip(_BLANK)
    return _parse(line, stop - len(line), "line")


def begins_with_object(lead: bytes) -> bool:
    return lead.lstrip(_BLANK).startswith(b"{")


def _has_lines(lead: bytes) -> bool:
    first, _, others = lead.lstrip(_BLANK).partition(b"\n")
    is_braced = first.startswith(b"{") and begins_with_object(others)
    return is_braced and type(_parse(first, 0, "line")) is dict


@functools.cache
def _item_pattern() -> re.Pattern[bytes]:
    """An object, told by its braces alone. Parsing it to find its end would take twice the time."""
    flat = rb'[^{}"]++|"[^"\\]*+(?:\\.[^"\\]*+)*+"'
    pattern = rb"\{(?:%s)*+\}" % flat
    for _ in range(MAX_DEPTH - 1):
        pattern = rb"\{(?:%s|%s)*+\}" % (flat, pattern)
    return re.compile(_SEPARATOR + pattern, re.DOTALL)


def _scan_items(data: Buffer, left: int, *, is_array: bool) -> Scan:
    """A record is an object, with the bracket or comma before it."""
    stops, position, match = [], 0, _item_pattern().match
    while item := match(data, position):
        stops.append(position := item.end())
    ending, following = _match_ending(data, position), _skip_separator(data, position)
    if not ending and data[following : following + 1] not in (b"{", b""):
        found = bytes(data[following : following + 24])
        if b"\0" in found or found.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise DamageError(explain_bytes(found, "json"))
        raise DamageError(f"an item is not a JSON object ({found!r}...); write an array of objects")
    if len(data) - position > MAX_ITEM_BYTES:
        raise DamageError("an item is longer than 64 MiB; write the samples as a top-level array")
    if left:
        return Scan(stops, position, {})
    if ending and (ending[1] or not is_array):
        return Scan(stops, len(data), {})
    reason = f"the file is cut short, or an item is unbalanced or nested over {MAX_DEPTH} deep"
    return Scan([*stops, len(data)], len(data), {len(stops): Damage(following, reason)})


def _skip_separator(data: Buffer, position: int) -> int:
    separator = _match_separator(data, position)
    assert separator
    return separator.end()


def _decode_item(data: Buffer, start: int, stop: int) -> Sample | Damage:
    start = _skip_separator(data, start)
    return _parse(bytes(data[start:stop]), start, "item")


def _frame_items(blob: Blob, options: ShardOptions) -> Framing:
    is_array = read_start(blob, options.packing, LEAD_BYTES).lstrip(_BLANK).startswith(b"[")
    return Framing(functools.partial(_scan_items, is_array=is_array), _decode_item)


JSONL = DatasetFormat(
    "jsonl",
    suffixes=("jsonl", "ndjson", "jsonlines"),
    open_shard=record_opener("jsonl", Framing(scan_lines, _decode_line, find_line_start)),
    recognizes=_has_lines,
    takes_packing=True,
)
JSON = DatasetFormat(
    "json",
    suffixes=("json",),
    open_shard=record_opener("json", _frame_items),
    recognizes=lambda lead: bool(_match_array(lead)),
    load_libraries=_item_pattern,
    takes_packing=True,
    is_everyday=True,
)
