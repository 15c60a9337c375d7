"""The small modules that follow pooling. Each takes [texts, width], and treats rows alike."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from ... import _ops
from ..._core import Tensor, format_shape, tensor
from .._settings import Settings

Arrays = Mapping[str, np.ndarray]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": _ops.tanh,
    "ReLU": _ops.relu,
    "GELU": _ops.gelu,
    "SiLU": _ops.silu,
    "Sigmoid": _ops.sigmoid,
}


class Head(Protocol):
    width: int  # of its result

    def __call__(self, x: np.ndarray) -> np.ndarray: ...


class Normalize:
    def __init__(self, config: Settings, arrays: Arrays, width: int) -> None:
        self.width = width

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)


class LayerNorm:
    def __init__(self, config: Settings, arrays: Arrays, width: int) -> None:
        self.width = width
        self._weight = tensor(_take(config, arrays, "norm.weight", width))
        self._bias = tensor(_take(config, arrays, "norm.bias", width))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return _ops.layer_norm(tensor(x), self._weight, self._bias).numpy()


class Dense:
    def __init__(self, config: Settings, arrays: Arrays, width: int) -> None:
        self.width = config.count("out_features")
        self._weight = _take(config, arrays, "linear.weight", self.width, width)
        has_bias = config.switch("bias", True)
        self._bias = _take(config, arrays, "linear.bias", self.width) if has_bias else 0
        self._adds_input, self._residual = config.switch("use_residual"), None
        if self._adds_input and width != self.width:
            self._residual = _take(config, arrays, "residual.weight", self.width, width)
        module, _, name = str(config.get("activation_function", "torch.nn.Tanh")).rpartition(".")
        if not module.startswith("torch.nn") or name not in _ACTIVATIONS:
            advice = f"millpond runs torch's {', '.join(_ACTIVATIONS)}"
            raise config.unsupported("activation_function", advice)
        self._activate = _ACTIVATIONS[name]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        # A matrix product would round differently with the number of rows.
        result = self._activate(tensor(np.vecdot(x[:, None], self._weight) + self._bias)).numpy()
        if not self._adds_input:
            return result
        return result + (x if self._residual is None else np.vecdot(x[:, None], self._residual))


def _take(config: Settings, arrays: Arrays, name: str, *shape: int) -> np.ndarray:
    if name not in arrays or arrays[name].shape != shape:
        raise ValueError(
            f"the weights beside {config.source} have no {name} of shape {format_shape(shape)}; "
            "check that the modules belong together"
        )
    return arrays[name]
