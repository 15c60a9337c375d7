"""The parts of TensorFlow's GraphDef that the importer reads, and their values in Python."""

import math
from functools import cache
from typing import Any

import numpy as np

from ....tensor_io._tf_encodings import Schema, message_classes
from ..._core import MAX_RANK, DType, Shape, bfloat16
from ._allowance import allowance

# Field numbers are those of the .proto files in tensorflow/core/framework.
_SCHEMA: Schema = {
    "GraphDef": {"node": (1, "repeated NodeDef"), "library": (2, "Library")},
    "NodeDef": {
        "name": (1, "string"),
        "op": (2, "string"),
        "input": (3, "repeated string"),
        "attr": (5, "repeated AttrEntry"),
    },
    "AttrEntry": {"key": (1, "string"), "value": (2, "AttrValue")},
    "AttrValue": {
        "list": (1, "ListValue"),
        "s": (2, "bytes"),
        "i": (3, "int64"),
        "f": (4, "float"),
        "b": (5, "bool"),
        "type": (6, "int32"),
        "shape": (7, "TensorShape"),
        "tensor": (8, "TensorProto"),
        "func": (10, "Named"),
    },
    "ListValue": {"i": (3, "repeated int64")},
    "Named": {"name": (1, "string")},
    "TensorShape": {"dim": (2, "repeated Dim"), "unknown_rank": (3, "bool")},
    "Dim": {"size": (1, "int64")},
    "TensorProto": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "TensorShape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"),
        "double_val": (6, "repeated double"),
        "int_val": (7, "repeated int32"),
        "int64_val": (10, "repeated int64"),
        "bool_val": (11, "repeated bool"),
        "half_val": (13, "repeated int32"),
        "uint32_val": (16, "repeated uint32"),
        "uint64_val": (17, "repeated uint64"),
    },
    "Library": {"function": (1, "repeated FunctionDef")},
    "FunctionDef": {
        "signature": (1, "Signature"),
        "node_def": (3, "repeated NodeDef"),
        "ret": (4, "repeated TextEntry"),
    },
    "Signature": {
        "name": (1, "string"),
        "input_arg": (2, "repeated Named"),
        "output_arg": (3, "repeated Named"),
    },
    "TextEntry": {"key": (1, "string"), "value": (2, "string")},
}

_TYPES: dict[int, tuple[Any, str]] = {  # DataType: (dtype, the field that lists its values)
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    9: (np.int64, "int64_val"),
    10: (np.bool_, "bool_val"),
    14: (bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}
_OTHER_TYPES = {7: "string", 8: "complex64", 18: "complex128", 20: "resource", 21: "variant"}
_MAX_CONSTANT_BYTES = 2**31  # protobuf's own limit for a whole message


@cache
def messages() -> dict[str, Any]:
    return message_classes(_SCHEMA, purpose="Importing a GraphDef")


def parse_graph_def(data: bytes) -> Any:
    graph_def = messages()["GraphDef"]()
    from google.protobuf.message import DecodeError

    try:
        graph_def.ParseFromString(bytes(data))
    except DecodeError as cause:
        raise ValueError(
            "these bytes are not a binary GraphDef; write a frozen one with as_text=False"
        ) from cause
    if not graph_def.node:
        raise ValueError("this GraphDef has no nodes; a SavedModel must be frozen first")
    return graph_def


def unsupported_type(code: int) -> str | None:
    return None if code in _TYPES else _OTHER_TYPES.get(code, f"DataType {code}")


def dtype_of(code: int) -> DType:
    if name := unsupported_type(code):
        raise NotImplementedError(f"tensors of {name} are not supported")
    return np.dtype(_TYPES[code][0])


def shape_of(shape: Any) -> Shape | None:
    if len(shape.dim) > MAX_RANK:
        raise ValueError(f"a shape has at most {MAX_RANK} sizes")
    return None if shape.unknown_rank else tuple(None if d.size < 0 else d.size for d in shape.dim)


def array_of(tensor: Any) -> np.ndarray:
    dtype, shape = dtype_of(tensor.dtype), shape_of(tensor.tensor_shape)
    if shape is None or None in shape or math.prod(shape) * dtype.itemsize > _MAX_CONSTANT_BYTES:
        raise ValueError(f"a constant's shape must be known and under 2 GiB, not {shape}")
    if content := tensor.tensor_content:
        allowance().spend(size=len(content))
        return np.frombuffer(content, dtype).reshape(shape)
    field = _TYPES[tensor.dtype][1]
    listed = list(getattr(tensor, field)) or [0]
    values = (
        np.array(listed, np.uint16).view(dtype) if field == "half_val" else np.array(listed, dtype)
    )
    if len(values) == 1:
        return np.broadcast_to(values[0], shape)
    allowance().spend(size=math.prod(shape) * dtype.itemsize)
    # A short list repeats its last value.
    return np.pad(values, (0, math.prod(shape) - len(values)), "edge").reshape(shape)


class Attrs:
    """A node's attributes. Writers may leave out those that have their default value."""

    def __init__(self, node: Any) -> None:
        self.raw = {entry.key: entry.value for entry in node.attr}

    def __getitem__(self, name: str) -> Any:
        if name not in self.raw:
            raise ValueError(f"it lacks the attribute {name!r}")
        for field, value in self.raw[name].ListFields():
            return _DECODERS.get(field.name, lambda plain: plain)(value)
        raise ValueError(f"its attribute {name!r} has no value")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.raw else default


_DECODERS = {
    "list": lambda value: list(value.i),
    "s": lambda value: value.decode(),
    "type": dtype_of,
    "shape": shape_of,
    "tensor": array_of,
    "func": lambda value: value.name,
}
