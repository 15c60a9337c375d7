"""ONNX: a protocol buffer whose graphs hold tensors, or name the files that do.

A protobuf library would read the whole file to parse it. This walks the fields and skips the data.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ....fs._objects import Blob
from ..._errors import FormatError
from ..._npy import MAX_AXES
from ..._validation import DamageError, TruncationError, decode_text
from .._layout import (
    ByteRange,
    ByteSource,
    Contents,
    Decoded,
    InMemory,
    Manifest,
    Placeholder,
    Strided,
    TensorEntry,
    TensorSpec,
    dtype_named,
    parsing,
    part_of,
    plain_spec,
    warn_left_out,
)
from ._cursor import Cursor

_KIND = "ONNX model"
_MAX_FIELDS = 2**23
_DTYPE_NAMES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16", 9: "bool"}
_DTYPE_NAMES |= {2: "uint8", 4: "uint16", 12: "uint32", 13: "uint64", 14: "complex64"}
_DTYPE_NAMES |= {3: "int8", 5: "int16", 6: "int32", 7: "int64", 15: "complex128"}
_DTYPE_NAMES |= {17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2"}
_DTYPE_NAMES |= {20: "float8_e5m2fnuz", 24: "float8_e8m0fnu", 23: "float4_e2m1fn"}
_DTYPE_NAMES |= {21: "uint4", 22: "int4", 25: "uint2", 26: "int2"}
_DTYPE_NAMES |= {27: "float6_e2m3fn", 28: "float6_e3m2fn"}
_PACKED_BITS = {21: 4, 22: 4, 23: 4, 25: 2, 26: 2, 27: 6, 28: 6}
_STRING_TYPE = 8

# Field numbers, by message.
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version", 4: "domain", 6: "doc_string"}
_IR_VERSION, _GRAPH, _OPSETS, _PROPERTIES, _TRAINING, _FUNCTIONS = 1, 7, 8, 14, 20, 25
_NODES, _INITIALIZERS, _SPARSE_INITIALIZERS, _FUNCTION_NODES = 1, 5, 15, 7
_OUTPUTS, _OPERATOR, _ATTRIBUTES = 2, 4, 5
_TENSOR, _SUBGRAPH, _TENSORS, _SUBGRAPHS, _SPARSE_TENSOR = 5, 6, 10, 11, 22
_DIMS, _DATA_TYPE, _SEGMENT, _STRINGS, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 6, 8, 9, 13, 14
_VARINT_DATA = 5  # int32_data, which holds every type that is not below
_DATA_FIELDS = {1: 4, 14: 4, 11: 10, 15: 10, 7: 7, 12: 11, 13: 11}  # by data type
_FIXED_DATA = (4, 10)  # float_data and double_data


class _Message:
    """Where the values of each field lie. As in protobuf, a message given twice is their sum."""

    def __init__(self, walk: "_Walk", extents: list[range]) -> None:
        self._walk, cursor = walk, walk.cursor
        self.fields: dict[int, list[range]] = defaultdict(list)
        for extent in extents:
            cursor.position = extent.start
            while cursor.position < extent.stop:
                number, wire_type = divmod(cursor.varint(), 8)
                if not number or wire_type not in (0, 1, 2, 5):
                    raise DamageError(f"byte {cursor.position:,} starts no field")
                size = cursor.varint() if wire_type == 2 else {0: 0, 1: 8, 5: 4}[wire_type]
                start = cursor.position
                cursor.skip(size) if wire_type else cursor.varint()
                if cursor.position > extent.stop:
                    raise DamageError(f"the field at byte {start:,} runs past its message")
                self.fields[number].append(range(start, cursor.position))
                walk.field_count += 1
                if walk.field_count > _MAX_FIELDS:
                    raise DamageError(f"it has more than {_MAX_FIELDS:,} fields")

    def each(self, number: int) -> Iterator["_Message"]:
        return (_Message(self._walk, [extent]) for extent in self.fields[number])

    def values(self, number: int) -> list[bytes]:
        return [self._walk.cursor.take_at(it.start, len(it)) for it in self.fields[number]]

    def text(self, number: int) -> str:
        return decode_text(b"".join(self.values(number)[-1:]))

    def numbers(self, number: int) -> list[int]:
        """No more than a shape that is too long would have."""
        cursor, numbers = self._walk.cursor, []
        for extent in self.fields[number]:
            cursor.position = extent.start
            while cursor.position < extent.stop and len(numbers) <= MAX_AXES:
                numbers.append(cursor.varint())
        return numbers

    def number(self, number: int) -> int:
        return (self.numbers(number) or [0])[-1]

    def pairs(self, number: int) -> dict[str, str]:
        return {pair.text(1): pair.text(2) for pair in self.each(number)}


class _Walk:
    """Finds every tensor: initializers, nodes' constants, and those of the graphs inside nodes."""

    def __init__(self, source: ByteSource) -> None:
        self.cursor, self.field_count = Cursor(source), 0
        self.tensors: dict[str, _Message] = {}
        self.sparse: list[str] = []
        self.model = model = _Message(self, [range(source.size)])
        if not model.fields[_GRAPH]:
            raise TruncationError("it has no graph")
        self._graphs = deque([("", _Message(self, model.fields[_GRAPH]))])
        for training in model.each(_TRAINING):
            self._graphs += [("training", it) for field in (1, 2) for it in training.each(field)]
        self._add_waiting_graphs()
        for function in model.each(_FUNCTIONS):
            for node in function.each(_FUNCTION_NODES):
                self._add_node(function.text(1), node)
        self._add_waiting_graphs()

    def _add_waiting_graphs(self) -> None:
        while self._graphs:
            self._add_graph(*self._graphs.popleft())

    def _add_graph(self, scope: str, graph: _Message) -> None:
        for tensor in graph.each(_INITIALIZERS):
            self._add(scope, tensor.text(_NAME), tensor)
        for sparse in graph.each(_SPARSE_INITIALIZERS):
            self.sparse += [values.text(_NAME) for values in sparse.each(1)]
        for node in graph.each(_NODES):
            self._add_node(scope, node)

    def _add_node(self, scope: str, node: _Message) -> None:
        output = decode_text(b"".join(node.values(_OUTPUTS)[:1]))[:1000]
        for attribute in node.each(_ATTRIBUTES):
            place = f"{output}/{attribute.text(1)}"
            for graph in (*attribute.each(_SUBGRAPH), *attribute.each(_SUBGRAPHS)):
                self._graphs.append((place, graph))
            for tensor in (*attribute.each(_TENSOR), *attribute.each(_TENSORS)):
                self._add(scope, output if node.text(_OPERATOR) == "Constant" else place, tensor)
            self.sparse += [output] * bool(attribute.fields[_SPARSE_TENSOR])

    def _add(self, scope: str, name: str, tensor: _Message) -> None:
        """Branches may use one name for different tensors, so the later ones get their place."""
        if name in self.tensors:
            name = f"{scope}/{name}" if scope else name
        if name in self.tensors:
            name = f"{name}#{len(self.tensors)}"
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise DamageError(f"two different tensors would both be named {name!r}")


def read_model(source: ByteSource, name: str) -> Manifest:
    with parsing(source.url, _KIND):
        walk = _Walk(source)
        outside = {
            key: tensor.pairs(_EXTERNAL)
            for key, tensor in walk.tensors.items()
            if tensor.number(_LOCATION) == 1
        }
    for place in outside.values():
        place["location"] = place.get("location", "").removeprefix("./")
    files = sorted({place["location"] for place in outside.values()})
    return Manifest(files, partial(_assemble, source, walk, outside))


def _assemble(
    source: ByteSource, walk: _Walk, outside: dict[str, dict[str, str]], blobs: Mapping[str, Blob]
) -> Contents:
    entries: dict[str, TensorEntry] = {}
    unread = dict.fromkeys(walk.sparse, Placeholder("onnx.SparseTensorProto"))
    with parsing(source.url, _KIND):
        metadata = _model_values(walk.model)
        for name, tensor in walk.tensors.items():
            code = tensor.number(_DATA_TYPE)
            if code == _STRING_TYPE:
                metadata[name] = tensor.values(_STRINGS)
            elif code not in _DTYPE_NAMES or tensor.fields[_SEGMENT]:
                unread[name] = Placeholder(f"onnx.TensorProto.DataType({code})")
            else:
                entries[name] = _entry(source, name, tensor, outside.get(name), blobs)
    why = "they are sparse, or of a type that millpond does not read; load them with onnx"
    warn_left_out(source.url, list(unread), why)
    return Contents(entries, metadata | unread)


def _model_values(model: _Message) -> dict[str, Any]:
    texts = {key: model.text(number) for number, key in _MODEL_TEXTS.items()}
    return {
        "ir_version": model.number(_IR_VERSION),
        "opset_import": {opset.text(1): opset.number(2) for opset in model.each(_OPSETS)},
        **{key: text for key, text in texts.items() if text},
        **model.pairs(_PROPERTIES),
    }


def _entry(
    source: ByteSource,
    name: str,
    tensor: _Message,
    place: Mapping[str, str] | None,
    blobs: Mapping[str, Blob],
) -> TensorEntry:
    code = tensor.number(_DATA_TYPE)
    spec = plain_spec(_dtype(code, source.url), tensor.numbers(_DIMS), name=name)
    field = _RAW if place or tensor.fields[_RAW] else _DATA_FIELDS.get(code, _VARINT_DATA)
    bits = _PACKED_BITS.get(code, 0)
    bits = 0 if bits == 6 and field != _RAW else bits  # those are listed one by one
    size = -(-spec.size * bits // 8) if bits else spec.nbytes
    extents = tensor.fields[field][-1:] if field == _RAW else tensor.fields[field]
    if place:
        start, length = (_decimal(place, key, name) for key in ("offset", "length"))
        data = part_of(blobs[place["location"]], start, length or size, name=name)
    elif len(extents) == 1:
        data = ByteRange(source, extents[0].start, len(extents[0]))
    else:  # none, or a list that is not packed
        data = InMemory(b"".join(tensor.values(field)), source)
    has_varints = field != _RAW and field not in _FIXED_DATA
    count = size // spec.dtype.itemsize
    if not (count <= data.size <= 10 * count if has_varints else data.size == size):
        raise DamageError(f"{name!r} has {data.size:,} bytes for {spec.dtype} {spec.shape}")
    if not bits and not has_varints:
        return Strided(data, 0, spec.dtype, spec.shape, name=name)
    decode = partial(_decode, spec, count if has_varints else None, bits)
    return Decoded(data, dataclasses.replace(spec, stored_bytes=data.size), decode, name=name)


def _dtype(code: int, url: str) -> np.dtype:
    try:
        return dtype_named(_DTYPE_NAMES[code])
    except TypeError as cause:
        raise FormatError(f"{url} holds {_DTYPE_NAMES[code]} tensors; upgrade ml_dtypes") from cause


def _decimal(place: Mapping[str, str], key: str, name: str) -> int:
    text = place.get(key, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise DamageError(f"the {key} of {name!r} is not a number of bytes")
    return int(text)


def _decode(spec: TensorSpec, varint_count: int | None, bits: int, data: memoryview) -> np.ndarray:
    if varint_count is None:
        units = np.frombuffer(data, np.uint8)
    elif len(units := _varints(data).astype(f"u{spec.dtype.itemsize}")) != varint_count:
        raise DamageError(f"it has {len(units):,} values for the shape {spec.shape}")
    if bits:  # the first element is in the lowest bits
        stream = np.unpackbits(units, count=spec.size * bits, bitorder="little")
        units = np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little")
    return units.view(spec.dtype).reshape(spec.shape)


def _varints(data: memoryview) -> np.ndarray:
    digits = np.frombuffer(data, np.uint8)
    stops = np.flatnonzero(digits < 0x80) + 1
    lengths = np.diff(stops, prepend=0)
    if lengths.sum() != len(digits) or (longest := lengths.max(initial=0)) > 10:
        raise DamageError("a number has no end")
    values = np.zeros(len(stops), np.uint64)
    for place in range(longest):
        longer = np.flatnonzero(lengths > place)
        digit = digits[stops[longer] - lengths[longer] + place] & 0x7F
        values[longer] |= digit.astype(np.uint64) << np.uint64(7 * place)
    return values
