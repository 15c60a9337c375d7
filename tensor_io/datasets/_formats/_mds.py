"""Mosaic's MDS shards. All numbers take 4 bytes.

    count | each sample's offset, and the end | the columns, as JSON | samples

A sample is the sizes of its columns that have no fixed size, and then all its columns.
"""

import decimal
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from ..._validation import DamageError, expect, load_json, require
from .._shards import FREE_EXPANSION_BYTES, Buffer, Damage, Sample, Shard, Span
from ._format import DatasetFormat, ShardOptions
from ._listed import ListedShard
from ._packing import read_start
from ._records import Framing, Scan, record_opener

MAX_DESCRIPTION_BYTES = 2**20
MAX_JSON_BYTES = 2**24  # of one value, which takes up to 30 times that as Python objects
_COUNT_AND_START = struct.Struct("<II")
_ARRAY_TYPES = {
    8 * np.dtype(name).itemsize + "uif".index(name[0]): np.dtype(name)
    for name in ("u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8")
}
_NUMBER_TYPES = {dtype.name: dtype for dtype in _ARRAY_TYPES.values()}

Decoder = Callable[[bytes], Any]


def _to_json(data: bytes) -> Any:
    if len(data) > MAX_JSON_BYTES:
        raise DamageError("a JSON value is longer than 16 MiB, which is the limit")
    return load_json(data)


def _to_array(dtype: np.dtype | None, shape: Any, data: bytes) -> np.ndarray:
    """What the column does not fix comes first: a byte for the type, then the shape."""
    position = 0
    if dtype is None:
        dtype, position = _ARRAY_TYPES[data[0]], 1
    if shape is None:
        axes, width = data[position] >> 2, 1 << (data[position] & 3)
        shape = np.frombuffer(data, f"<u{width}", axes, position + 1).tolist()
        position += 1 + axes * width
    return np.frombuffer(data, dtype, offset=position).reshape(shape).copy()


_DECODERS: dict[str, Decoder] = {
    "str": bytes.decode,
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "json": _to_json,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
}


def _decoder(encoding: str) -> Decoder:
    """Images stay bytes, as in a tar. So do pickles, which could run code."""
    kind, *details = encoding.split(":")
    if kind in _NUMBER_TYPES:
        return lambda data: np.frombuffer(data, _NUMBER_TYPES[kind])[0]
    if kind != "ndarray":
        return _DECODERS.get(kind, bytes)
    dtype = require(_NUMBER_TYPES, details[0]) if details else None
    try:
        shape = [int(size) for size in details[1].split(",")] if details[1:] else None
    except ValueError:
        raise DamageError(f"{encoding!r:.60} is not an encoding") from None
    return functools.partial(_to_array, dtype, shape)


class _Columns:
    def __init__(self, text: bytes) -> None:
        config = expect(load_json(text), dict, "the description of its columns")
        names, encodings, sizes = (
            require(config, f"column_{part}", list) for part in ("names", "encodings", "sizes")
        )
        if not 0 < len(names) == len(encodings) == len(sizes):
            raise DamageError("the description of its columns is incomplete")
        self._names = [expect(name, str, "a column's name") for name in names]
        self._decoders = [_decoder(expect(each, str, "an encoding")) for each in encodings]
        self._sizes = [expect(size, int | None, "a column's size") for size in sizes]
        if any(size is not None and size <= 0 for size in sizes):
            raise DamageError("a column's size is not positive")
        self._varying = struct.Struct(f"<{sizes.count(None)}I")
        self._fixed_bytes = self._varying.size + sum(filter(None, sizes))

    def scan(self, data: Buffer, left: int) -> Scan:
        stops, position = [], 0
        while (stop := position + self._fixed_bytes) <= len(data):
            if (stop := stop + sum(self._varying.unpack_from(data, position))) > len(data):
                break
            stops.append(position := stop)
        reason = "the file ends in the middle of it"
        if left or position == len(data):
            overruns = position < len(data) and stop > len(data) + left
            return Scan(stops, position, {}, reason if overruns else None)
        return Scan([*stops, len(data)], len(data), {len(stops): Damage(position, reason)})

    def decode(self, record: Buffer) -> Sample:
        varying = self._varying.unpack_from(record) if len(record) >= self._fixed_bytes else ()
        if len(record) != self._fixed_bytes + sum(varying):
            raise DamageError("its columns' sizes do not add up to its own")
        sample, position, sizes = {}, self._varying.size, iter(varying)
        for name, decode, size in zip(self._names, self._decoders, self._sizes, strict=True):
            value = bytes(record[position : (position := position + (size or next(sizes)))])
            try:
                sample[name] = decode(value)
            except (ArithmeticError, LookupError, ValueError) as cause:
                raise DamageError(f"its {name!r} cannot be decoded ({cause!s:.100})") from cause
        return sample

    def decode_span(self, data: Buffer, start: int, stop: int) -> Sample | Damage:
        try:
            return self.decode(data[start:stop])
        except DamageError as cause:
            return Damage(start, str(cause))


def _description_span(lead: bytes) -> tuple[int, int]:
    if len(lead) >= _COUNT_AND_START.size:
        count, stop = _COUNT_AND_START.unpack_from(lead)
        start = 4 * (count + 2)
        if start < stop <= min(start + MAX_DESCRIPTION_BYTES, FREE_EXPANSION_BYTES):
            return start, stop
    raise DamageError("it does not begin like an MDS shard")


class _PlainShard(ListedShard):
    def __init__(self, store: Store, blob: Blob) -> None:
        super().__init__(store, blob, layout="mds")
        self._parsed: tuple[bytes, _Columns] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parsed": None}

    def _read_header(self) -> bytes:
        stop = _description_span(self.blob.read(0, _COUNT_AND_START.size))[1]
        if stop > self.blob.size:
            raise DamageError("it ends within its header")
        return self.blob.read(0, stop)

    def _header(self) -> bytes:  # not kept, since a dataset may have many thousands
        return self._remembered("header", self._read_header)

    def _length(self) -> int:
        if self._parsed is None:
            header = self._header()
            self._parsed = header[:8], _columns(header[_description_span(header)[0] :])
        return _COUNT_AND_START.unpack(self._parsed[0])[0]

    def _read_bounds(self, first: int, last: int) -> np.ndarray:
        return np.frombuffer(self._header(), "<u4", last - first + 1, 4 + 4 * first).astype(int)

    def _decode(self, record: Buffer) -> Sample:
        assert self._parsed
        return self._parsed[1].decode(record)

    def header_spans(self) -> list[Span]:
        if self._parsed is None and self.store.recall(self._key("header")) is None:
            return [(self.blob, 0, 1)]
        return []


_columns = functools.lru_cache(maxsize=16)(_Columns)


def _frame_packed(blob: Blob, options: ShardOptions) -> Framing:
    start, stop = _description_span(read_start(blob, options.packing, _COUNT_AND_START.size))
    columns = _columns(read_start(blob, options.packing, stop)[start:])
    return Framing(columns.scan, columns.decode_span, header_bytes=stop)


def _open_shard(store: Store, blob: Blob, options: ShardOptions) -> Shard:
    if options.packing:
        return record_opener("mds", _frame_packed)(store, blob, options)
    return _PlainShard(store, blob)


def _recognizes(lead: bytes) -> bool:
    try:
        start, _ = _description_span(lead)
    except DamageError:
        return False
    if start + 16 <= len(lead):
        return lead.startswith(b'{"column_', start)
    offsets = np.frombuffer(lead, "<u4", min(start, len(lead)) // 4)[1:].astype(int)
    return len(offsets) > 1000 and bool((np.diff(offsets) > 0).all())


MDS = DatasetFormat(
    "mds", suffixes=("mds",), open_shard=_open_shard, recognizes=_recognizes, takes_packing=True
)
