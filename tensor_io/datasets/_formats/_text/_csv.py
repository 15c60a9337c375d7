"""CSV and TSV, with a header row.

Rows are found and split by one grammar. The `csv` module and pyarrow do not say at which byte a row
ends, which chunks and random access need.
"""

import functools
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable

from .....fs._objects import Blob
from ...._validation import DamageError
from ..._shards import Buffer, Damage, Sample
from .._format import LEAD_BYTES, DatasetFormat, ShardOptions
from .._packing import read_start
from .._records import Framing, Scan, record_opener
from ._lines import explain_bytes

MAX_ROW_BYTES = 2**26
MAX_HEADER_BYTES = 2**20

_SEPARATORS = ",;\t|"
_INSIDE_QUOTES = r'[^"]*+(?:""[^"]*+)*+'
_NULLS = frozenset(("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan"))
_TRUTHS = {"true": True, "false": False}
# With a leading zero, digits are a code and not a number.
_is_whole = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})").fullmatch
_is_real = re.compile(
    r"[-+]?(((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+|0|[1-9][0-9]{0,18})([eE][-+]?[0-9]+)?|inf)"
).fullmatch
_match_excel_hint = re.compile(rb"sep=([,;\t|])\r?\n").match


class _Dialect:
    """A field that is not wholly inside quotes is taken as it stands, quotes and all."""

    def __init__(self, separator: str, is_spaced: bool = False) -> None:
        self.separator, mark = separator, re.escape(separator)
        self._is_spaced, gap = is_spaced, mark + " ?+" * is_spaced
        quoted, plain = rf'"({_INSIDE_QUOTES})"(?![^{mark}\r\n])', rf"[^{mark}\r\n]*+"
        blanks = rf"(?:[{mark} \t]*+[\r\n]++)*+"

        def row(unfinished: str, end: str) -> Callable[..., re.Match[bytes] | None]:
            field = rf"(?>{quoted}|(?!{unfinished}){plain})".replace('"(', '"(?:', 1)
            fields = rf'[^"\r\n]*+{end}|{field}(?:{gap}{field})*+{end}'
            return re.compile(rf"{blanks}(?![{mark} \t]*+\Z)(?:{fields})".encode()).match

        unclosed = rf'"{_INSIDE_QUOTES}\Z'
        self._match_row = row(unclosed, r"(?:\r\n?|\n)")
        # Many TSV files are written with no quoting, so a lone quote in one is only a character.
        self._match_last_rows = row("(?!)" if separator == "\t" else unclosed, r"(?:\r\n?|\n|\Z)")
        self._match_blanks = re.compile(blanks.encode()).match
        self._match_ending = re.compile(rf"[{mark} \t]*+\Z".encode()).match
        self._find_fields = re.compile(rf"{gap}(?:{quoted}|({plain}))").findall

    def skip_blanks(self, data: Buffer, start: int) -> int:
        blanks = self._match_blanks(data, start)
        assert blanks
        return blanks.end()

    def scan(self, data: Buffer, left: int) -> Scan:
        """A record is a row that is not empty, with the empty rows before it."""
        stops, position = [], 0
        match = self._match_row if left else self._match_last_rows
        while row := match(data, position):
            stops.append(position := row.end())
        position = self.skip_blanks(data, position)
        if len(data) - position > MAX_ROW_BYTES:
            raise DamageError("a row is longer than 64 MiB; look for a quote that is never closed")
        if left or self._match_ending(data, position):
            return Scan(stops, position if left else len(data), {})
        damage = Damage(position, "a quote is never closed, or the file is cut short")
        return Scan([*stops, len(data)], len(data), {len(stops): damage})

    def split(self, row: str) -> list[str]:
        row = row.rstrip("\r\n")
        if '"' not in row and not self._is_spaced:
            return row.split(self.separator)
        found = self._find_fields(self.separator + row)
        return [plain or quoted.replace('""', '"') for quoted, plain in found]

    def first_row(self, data: bytes, start: int, *, is_whole: bool) -> re.Match[bytes] | None:
        return (self._match_last_rows if is_whole else self._match_row)(data, start)


_dialect = functools.cache(_Dialect)


class _Header:
    """A file's first row, and the dialect that it shows."""

    def __init__(self, lead: bytes, separators: str, *, is_whole: bool) -> None:
        start = len(BOM_UTF8) * lead.startswith(BOM_UTF8)
        if hint := _match_excel_hint(lead, start):
            start, separators = hint.end(), hint[1].decode()
        self.dialect, self.stop = _dialect(separators[0]), len(lead) if is_whole else None
        self.fields: list[str] = []

        def consider(dialect: _Dialect, *, columns: int) -> None:
            if row := dialect.first_row(lead, start, is_whole=is_whole):
                fields = dialect.split(_text(lead[dialect.skip_blanks(lead, start) : row.end()]))
                if len(fields) >= columns:
                    self.dialect, self.fields, self.stop = dialect, fields, row.end()

        for separator in separators:  # the one that finds the most columns
            consider(_dialect(separator), columns=len(self.fields) + 1)
            if separators[0] == "\t" and len(self.fields) > 1:
                break
        if self.fields[1:] and all(field.startswith(" ") for field in self.fields[1:]):
            consider(_dialect(self.dialect.separator, True), columns=1)
        if not self.fields and is_whole and lead[start:].strip(b" \t\r\n" + separators.encode()):
            raise DamageError("a quote in its header is never closed")
        self.names = [field.strip() for field in self.fields]
        while self.names and not self.names[-1]:  # spreadsheets save empty columns too
            self.names.pop()
        if len(set(self.names)) < len(self.names):
            raise DamageError(
                f"its header gives two columns the same name ({self.names!s:.200}); "
                "make the first row name each column once"
            )


def _text(row: bytes) -> str:
    try:
        if b"\0" not in row[:4]:
            return row.decode()
    except UnicodeDecodeError:
        pass
    raise DamageError(explain_bytes(row, "csv"))


def _to_whole(field: str) -> object:
    return int(text) if _is_whole(text := field.strip()) else _to_real(field)


def _to_real(field: str) -> object:
    text = field.strip()
    return float(text) if _is_real(text) else None if text in _NULLS else field


def _to_truth(field: str) -> object:
    text = field.strip()
    return None if text in _NULLS else _TRUTHS.get(text.lower(), field)


def _converter(fields: Iterable[str]) -> Callable[[str], object] | None:
    """For a column that begins with these. It leaves a later field that does not fit as text."""
    if not (values := set(map(str.strip, fields)) - _NULLS):
        return None
    if all(map(_is_whole, values)):
        return _to_whole
    if all(map(_is_real, values)):
        return _to_real
    return _to_truth if all(value.lower() in _TRUTHS for value in values) else None


@functools.lru_cache(maxsize=4)
def _converters(example: bytes, separators: str) -> dict[str, Callable[[str], object] | None]:
    """By column, from the start of one file, so that all of a dataset's shards agree."""
    is_whole = len(example) < LEAD_BYTES
    header = _Header(example, separators, is_whole=is_whole)
    dialect, position, rows = header.dialect, header.stop or len(example), []
    while row := dialect.first_row(example, position, is_whole=is_whole):
        text = example[dialect.skip_blanks(example, position) : row.end()].decode(errors="replace")
        if len(fields := dialect.split(text)) >= len(header.names) and fields != header.fields:
            rows.append(fields)
        position = row.end()
    return dict(zip(header.names, map(_converter, zip(*rows, strict=False)), strict=False))


def _are_places(names: list[str]) -> bool:
    """As pandas names the columns of an array."""
    return names == [str(place) for place in range(len(names))]


def _frame(separators: str, blob: Blob, options: ShardOptions) -> Framing:
    for length in (LEAD_BYTES, MAX_HEADER_BYTES):
        lead = read_start(blob, options.packing, length)
        if (header := _Header(lead, separators, is_whole=len(lead) < length)).stop is not None:
            break
    else:
        raise DamageError("its first row is longer than 1 MiB; make that row name the columns")
    dialect, names = header.dialect, header.names
    example = options.example or lead[:LEAD_BYTES]
    by_name = _converters(example, separators) if options.dtype is None else {}
    typed = [(name, convert) for name in names if (convert := by_name.get(name))]

    if typed and all(_is_real(name) for name, _ in typed) and not _are_places(names):
        warnings.warn(
            f"the first row of {blob.url} is taken as its header, though it looks like data "
            f"({names!s:.100}); if it is, put a row of names before it",
            stacklevel=2,
        )

    def decode(data: Buffer, start: int, stop: int) -> Sample | Damage:
        start = dialect.skip_blanks(data, start)
        row = bytes(data[start:stop])
        if len(row) > MAX_HEADER_BYTES and row.count(dialect.separator.encode()) > 2**22:
            return Damage(start, "the row has millions of separators")
        try:
            fields = dialect.split(_text(row))
        except DamageError as cause:
            return Damage(start, str(cause))
        if len(fields) < len(names) or any(map(str.strip, fields[len(names) :])):
            return Damage(
                start,
                f"the row has {len(fields)} fields, and the first row names {len(names)} columns "
                f"({names!s:.100}); make that row the header, and quote fields that hold "
                f"{dialect.separator!r}",
            )
        if typed and fields == header.fields:
            return Damage(start, "the row repeats the header, as when files are joined with cat")
        sample: Sample = dict(zip(names, fields, strict=False))
        for name, convert in typed:
            sample[name] = convert(sample[name])
        return sample

    return Framing(dialect.scan, decode, header_bytes=header.stop)


def _format(name: str, separators: str) -> DatasetFormat:
    return DatasetFormat(
        name,
        suffixes=(name,),
        open_shard=record_opener(name, functools.partial(_frame, separators)),
        takes_packing=True,
        guesses_types=True,
        wants_example=True,
        is_everyday=True,
    )


CSV, TSV = _format("csv", _SEPARATORS), _format("tsv", "\t,;|")
