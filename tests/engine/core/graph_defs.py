"""GraphDefs, written without TensorFlow."""

import numpy as np

import millpond.engine as mp
from millpond.engine._graphs._tensorflow._messages import messages

TYPE_CODES = {"float32": 1, "float64": 2, "int32": 3, "int64": 9, "bool": 10}


class Builder:
    """Writes the nodes of a GraphDef, or of a function in its library."""

    def __init__(self, message=None):
        self.message = message or messages()["GraphDef"]()
        self.nodes = self.message.node_def if message else self.message.node

    def add(self, name, op, *inputs, **attrs):
        names = [
            x if isinstance(x, str) else self.constant(f"{name}/{n}", x)
            for n, x in enumerate(inputs)
        ]
        node = self.nodes.add(name=name, op=op, input=names)
        for key, value in attrs.items():
            field = node.attr.add(key=key).value
            if key in ("f", "cond", "body", "then_branch", "else_branch"):
                field.func.name = value
            elif isinstance(value, list):
                field.list.i.extend(value)
            elif isinstance(value, np.dtype):
                field.type = TYPE_CODES[value.name]
            else:
                kind = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
                setattr(field, kind, value.encode() if kind == "s" else value)
        return node

    def constant(self, name, value):
        array = value if isinstance(value, np.ndarray | np.generic) else np.int32(value)
        proto = self.add(name, "Const", dtype=array.dtype).attr.add(key="value").value.tensor
        proto.dtype, proto.tensor_content = TYPE_CODES[array.dtype.name], array.tobytes()
        for size in array.shape:
            proto.tensor_shape.dim.add(size=size)
        return name

    def placeholder(self, name, shape, dtype="float64"):
        proto = (
            self.add(name, "Placeholder", dtype=np.dtype(dtype)).attr.add(key="shape").value.shape
        )
        proto.SetInParent()
        for size in shape:
            proto.dim.add(size=size)

    def function(self, name, inputs, returns):
        function = self.message.library.function.add()
        function.signature.name = name
        for each in inputs:
            function.signature.input_arg.add(name=each)
        for number, each in enumerate(returns):
            function.signature.output_arg.add(name=f"out{number}")
            function.ret.add(key=f"out{number}", value=each)
        return Builder(function)

    def load(self):
        return mp.import_graph_def(self.message.SerializeToString())
