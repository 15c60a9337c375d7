"""The saved form of graphs and functions. docs/graphs.md describes the layout."""

import json
import math
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import xxhash

from .._core import NotFoundError, Tensor, as_dtype
from .._ops import ALL_REDUCE, FUSED  # noqa: F401  (a saved graph may use these ops)
from ._graph import Graph
from ._node import CONSTANT, EXTERNAL, Node
from ._subgraphs import Function

VERSION = 1
_MAGIC = b"MPGRAPH\n"
_PREFIX = struct.Struct("<8sIQQ")  # magic, version, bytes of JSON, checksum of all that follows

_Loaded = TypeVar("_Loaded")


def graph_to_bytes(graph: Graph) -> bytes:
    writer = _Writer()
    return writer.finish("graph", writer.graph(graph))


def function_to_bytes(function: Function) -> bytes:
    writer = _Writer()
    return writer.finish("function", writer.function(function))


def node_to_bytes(node: Node) -> bytes:
    """Equal for two nodes that do the same to inputs of the same names."""
    writer = _Writer()
    fields = writer.node(node)
    return writer.finish("node", [fields[key] for key in ("op", "inputs", "attrs")])


def graph_from_bytes(data: bytes) -> Graph:
    return _read(data, "graph", _Reader.graph)


def function_from_bytes(data: bytes) -> Function:
    return _read(data, "function", lambda reader, index: reader.functions[index])


class _Writer:
    def __init__(self) -> None:
        self._functions: list[Any] = []  # each after those that it calls
        self._indexes: dict[Function, int] = {}
        self._chunks: list[bytes] = []
        self._offset = 0

    def finish(self, kind: str, root: Any) -> bytes:
        header = json.dumps({"functions": self._functions, kind: root}, sort_keys=True).encode()
        checksum = xxhash.xxh3_64(header)
        for chunk in self._chunks:
            checksum.update(chunk)
        prefix = _PREFIX.pack(_MAGIC, VERSION, len(header), checksum.intdigest())
        return b"".join([prefix, header, *self._chunks])

    def graph(self, graph: Graph) -> Any:
        return {
            "nodes": [self.node(node) for node in graph.ordered()],
            "library": [self.function(graph.library[name]) for name in graph.library.names],
            "gradients": graph.library.gradients,
        }

    def node(self, node: Node) -> Any:
        try:
            attrs = {key: self._value(value) for key, value in sorted(node.attrs.items())}
        except ValueError as error:
            raise ValueError(f"cannot save {node.name}: {error}") from None
        return {
            "name": node.name,
            "op": (CONSTANT if node.op is EXTERNAL else node.op).name,
            "inputs": [source.name for source in node.inputs],
            "after": [first.name for first in node.control_inputs],
            "device": node.device,
            "attrs": attrs,
            "shapes": [output.spec.shape for output in node.outputs],
        }

    def function(self, function: Function) -> int:
        if function not in self._indexes:
            fields = {
                "name": function.name,
                "graph": self.graph(function.graph),
                "inputs": [symbol.name for symbol in function.inputs],
                "outputs": [symbol.name for symbol in function.outputs],
                "output_names": function.output_names,
                "description": function.description,
                "attrs": self._value(function.attrs),
            }
            self._indexes[function] = len(self._functions)
            self._functions.append(fields)
        return self._indexes[function]

    def _value(self, value: Any) -> Any:
        match value:
            case np.generic():
                return {"scalar": self._array(np.asarray(value))}
            case None | bool() | int() | str():
                return value
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case tuple() | list():
                return {"tuple" if isinstance(value, tuple) else "list": [*map(self._value, value)]}
            case dict() if all(isinstance(key, str) for key in value):
                return {"dict": {key: self._value(value[key]) for key in sorted(value)}}
            case np.dtype():
                return {"dtype": value.name}
            case np.ndarray() | Tensor():
                return {"array": self._array(np.asarray(value))}
            case Function():
                return {"function": self.function(value)}
        raise ValueError(f"an attribute of type {type(value).__name__} has no saved form")

    def _array(self, array: np.ndarray) -> Any:
        fields = {"dtype": as_dtype(array.dtype).name, "shape": array.shape, "offset": self._offset}
        self._chunks.append(array.astype(as_dtype(array.dtype), copy=False).tobytes())
        self._offset += array.nbytes
        return fields


def _read(data: bytes, kind: str, build: Callable[["_Reader", Any], _Loaded]) -> _Loaded:
    view = memoryview(data)
    if len(view) < _PREFIX.size or view[: len(_MAGIC)] != _MAGIC:
        raise ValueError(
            f"these bytes are not a {kind} saved by millpond; "
            "for TensorFlow's GraphDef, use import_graph_def"
        )
    _, version, header_bytes, checksum = _PREFIX.unpack_from(view)
    if version > VERSION:
        raise ValueError(
            f"this {kind} was saved in format {version}, and this millpond reads up to {VERSION}; "
            "upgrade millpond"
        )
    body = view[_PREFIX.size :]
    if xxhash.xxh3_64_intdigest(body) != checksum:
        raise ValueError(f"this saved {kind} is damaged or cut short; save or copy it again")
    try:
        header = json.loads(bytes(body[:header_bytes]))
        if kind not in header:
            raise ValueError(f"it holds no {kind}")
        return build(_Reader(header["functions"], body[header_bytes:]), header[kind])
    except NotFoundError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as cause:
        raise ValueError(f"this saved {kind} is not valid: {cause}") from cause


class _Reader:
    def __init__(self, functions: list[Any], arrays: memoryview) -> None:
        self._arrays = arrays
        self.functions: list[Function] = []
        for fields in functions:
            graph = self.graph(fields["graph"])
            function = Function(
                fields["name"],
                graph,
                [graph.tensor(name) for name in fields["inputs"]],
                [graph.tensor(name) for name in fields["outputs"]],
                output_names=fields["output_names"],
                description=fields["description"],
                attrs=self._value(fields["attrs"]),
            )
            self.functions.append(function)

    def graph(self, fields: Any) -> Graph:
        graph = Graph()
        for saved in fields["nodes"]:
            node = graph.add_op(
                saved["op"],
                [graph.tensor(name) for name in saved["inputs"]],
                {key: self._value(value) for key, value in saved["attrs"].items()},
                name=saved["name"],
                device=saved["device"],
                control_inputs=[graph[name] for name in saved["after"]],
            )
            for output, shape in zip(node.outputs, saved["shapes"], strict=True):
                output.set_shape(shape)
        library = graph.library
        for index in fields["library"]:
            library.add(self.functions[index])
        for name, gradient in fields["gradients"]:
            library.add(library[name], gradient=library[gradient])
        return graph

    def _value(self, saved: Any) -> Any:
        match saved:
            case {"tuple": items}:
                return tuple(map(self._value, items))
            case {"list": items}:
                return list(map(self._value, items))
            case {"dict": entries}:
                return {key: self._value(value) for key, value in entries.items()}
            case {"float": text}:
                return float(text)
            case {"dtype": name}:
                return np.dtype(object) if name == "object" else as_dtype(name)
            case {"array": fields}:
                return self._array(fields)
            case {"scalar": fields}:
                return self._array(fields)[()]
            case {"function": index}:
                return self.functions[index]
            case dict() | list():
                raise ValueError("an attribute is of an unknown kind")
        return saved

    def _array(self, fields: Any) -> np.ndarray:
        dtype, shape = as_dtype(fields["dtype"]), fields["shape"]
        stored = np.frombuffer(self._arrays, dtype, math.prod(shape), fields["offset"])
        array = stored.reshape(shape).copy()
        array.flags.writeable = False
        return array
