"""The saved form of graphs and functions. docs/graphs.md describes the layout."""

import json
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import xxhash

from .._core import MAX_RANK, NotFoundError, Tensor, TensorSpec, as_dtype, as_shape, get_op
from .._ops import ALL_REDUCE, FUSED, SPLIT  # noqa: F401  (a saved graph may use these ops)
from ._graph import Graph
from ._node import CONSTANT, EXTERNAL, PLACEHOLDER, Node
from ._subgraphs import Function

VERSION = 1
MAX_NESTING = 128
_MAGIC = b"MPGRAPH\n"
_PREFIX = struct.Struct("<8sIQQ")  # magic, version, bytes of JSON, checksum of all that follows

# What ops' rules and the reader raise when a value is not of the kind that they were written for.
_NONSENSE = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_NONSENSE += (StopIteration,)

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
    return _read(data, "function", _Reader.function)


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
    except _UnknownOpError:
        raise
    except _NONSENSE as cause:
        raise ValueError(f"this saved {kind} is not valid: {cause!s:.300}") from cause


class _UnknownOpError(NotFoundError, ValueError):
    """The graph may be sound, and only need an op that is not registered here."""


def _of_type(kind: type[_Loaded], value: Any) -> _Loaded:
    if type(value) is not kind:
        raise ValueError(f"{value!r:.40} stands where a {kind.__name__} belongs")
    return value


def _dtype_named(name: Any) -> np.dtype:
    if not _of_type(str, name).isalnum():  # NumPy would parse anything else as a record's fields
        raise ValueError(f"{name!r:.40} names no dtype")
    return as_dtype(name)


def _require_possible(spec: TensorSpec) -> None:
    """An op's shape rule trusts its attributes, which are the file's."""
    shape = () if spec.shape is None else _of_type(tuple, spec.shape)
    sizes = [operator.index(size) for size in shape if size is not None]
    is_possible = len(shape) <= MAX_RANK and all(0 <= size < 2**63 for size in sizes)
    if not (is_possible and isinstance(spec.dtype, np.dtype)):
        raise ValueError(f"no tensor can be {spec}")


class _Reader:
    """Builds through the graph's own methods, so that a file gets the checks that a program does.

    Everything that it makes is paid for by bytes of the file.
    """

    def __init__(self, functions: list[Any], arrays: memoryview) -> None:
        self._arrays, self._unread_bytes = arrays, len(arrays)
        self._functions: list[Function] = []
        self._depths: list[int] = []  # of the functions within each
        self._depth = 0
        for fields in _of_type(list, functions):
            self._functions.append(self._new_function(fields))
            self._depths.append(self._depth)
            self._depth = 0

    def function(self, index: int) -> Function:
        if not 0 <= _of_type(int, index) < len(self._functions):
            raise ValueError(f"it uses function {index} before that is defined")
        self._depth = max(self._depth, self._depths[index] + 1)
        if self._depth > MAX_NESTING:
            raise ValueError(f"its functions are nested more than {MAX_NESTING} deep")
        return self._functions[index]

    def _new_function(self, fields: Any) -> Function:
        name, graph = _of_type(str, fields["name"]), self.graph(fields["graph"])
        inputs, outputs = (
            [graph.tensor(each) for each in _of_type(list, fields[key])]
            for key in ("inputs", "outputs")
        )
        placeholders = [node for node in graph.nodes if node.op is PLACEHOLDER]
        if len(inputs) != len(placeholders) or {it.node for it in inputs} != set(placeholders):
            raise ValueError(f"the inputs of {name} are not its placeholders")
        output_names = [_of_type(str, each) for each in fields["output_names"]]
        if len(output_names) != len(outputs):
            raise ValueError(f"{name} does not have one name for each output")
        return Function(
            name,
            graph,
            inputs,
            outputs,
            output_names=output_names,
            description=fields["description"],
            attrs=self._value(fields["attrs"]),
        )

    def graph(self, fields: Any) -> Graph:
        graph = Graph()
        for saved in _of_type(list, fields["nodes"]):
            self._add_node(graph, saved)
        library = graph.library
        for index in dict.fromkeys(fields["library"]):
            if (function := self.function(index)).name in library:
                raise ValueError(f"its library has two functions named {function.name}")
            library.add(function)
        for name, gradient in fields["gradients"]:
            library.add(library[name], gradient=library[gradient])
        return graph

    def _add_node(self, graph: Graph, saved: Any) -> None:
        try:
            op = get_op(_of_type(str, saved["op"]))
        except NotFoundError as error:
            raise _UnknownOpError(str(error)) from None
        name, shapes = _of_type(str, saved["name"]), _of_type(list, saved["shapes"])
        attrs = {key: self._value(value) for key, value in saved["attrs"].items()}
        if op is EXTERNAL or (op is CONSTANT and not isinstance(attrs["value"], np.ndarray)):
            raise ValueError(f"{name} holds no array")
        if op is SPLIT and np.ndim(attrs["sections"]) == 0 and attrs["sections"] != len(shapes):
            raise ValueError(f"{name} does not have one shape for each of its parts")
        inputs = [graph.tensor(each) for each in _of_type(list, saved["inputs"])]
        node = graph.add_op(
            op,
            inputs,
            attrs,
            name=name,
            device=_of_type(str, saved["device"]),
            control_inputs=[_of_type(Node, graph[each]) for each in saved["after"]],
        )
        for output, shape in zip(node.outputs, shapes, strict=True):
            _require_possible(output.spec)
            output.set_shape(shape)
            _require_possible(output.spec)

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
                return np.dtype(object) if name == "object" else _dtype_named(name)
            case {"array": fields}:
                return self._array(fields)
            case {"scalar": fields}:
                return self._array(fields)[()]
            case {"function": index}:
                return self.function(index)
            case dict() | list():
                raise ValueError("an attribute is of an unknown kind")
        return saved

    def _array(self, fields: Any) -> np.ndarray:
        dtype, shape = _dtype_named(fields["dtype"]), as_shape(fields["shape"])
        _require_possible(TensorSpec(dtype, shape))
        offset, size = _of_type(int, fields["offset"]), math.prod(shape) * dtype.itemsize
        self._unread_bytes -= size  # arrays that overlap could ask for the same bytes without end
        if self._unread_bytes < 0 or not 0 <= offset <= len(self._arrays) - size:
            raise ValueError("its arrays take more bytes than it has")
        stored = np.frombuffer(self._arrays[offset : offset + size], dtype)
        array = stored.reshape(shape).copy()
        array.flags.writeable = False
        return array
