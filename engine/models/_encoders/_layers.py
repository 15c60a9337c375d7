"""How an encoder's projections are computed."""

from collections.abc import Sequence

import numpy as np

from ..._core import CPU, Tensor
from ..._ops import PreparedMatrix, activate, prepared_linear
from .._families._architecture import Parameters

_GPU_BATCH_TOKENS = 16384
_LEAST_INNER_WIDTH = 1536
_INNER_BYTES = 18 * 2**20  # a batch's largest array on a CPU, which malloc then hands out again


class Layers:
    """Projections on the weights as they are stored: on any device, and within any budget."""

    def __init__(self, parameters: Parameters, device: str, batch_tokens: int) -> None:
        self.parameters, self.device = parameters, device
        self.batch_tokens = batch_tokens

    def project(
        self, name: str, x: Tensor, *, addend: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        result = self.parameters.project(name, x, addend=addend)
        return activate(result, activation) if activation else result

    def project_each(self, names: Sequence[str], x: Tensor) -> list[Tensor]:
        """Projections of one size."""
        return [self.project(name, x) for name in names]


class PreparedLayers(Layers):
    """Projections on copies of the weights that are laid out for the CPU, each at its first use."""

    def __init__(self, parameters: Parameters, batch_tokens: int) -> None:
        super().__init__(parameters, CPU, batch_tokens)
        self._matrices: dict[tuple[str, ...], PreparedMatrix] = {}

    def project(
        self, name: str, x: Tensor, *, addend: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        return prepared_linear(x, self._matrix(name), addend=addend, activation=activation)

    def project_each(self, names: Sequence[str], x: Tensor) -> list[Tensor]:
        joined = prepared_linear(x, self._matrix(*names), addend=None, activation=None)
        width = joined.shape[1] // len(names)
        return [joined[:, at : at + width] for at in range(0, joined.shape[1], width)]

    def _matrix(self, *names: str) -> PreparedMatrix:
        if (matrix := self._matrices.get(names)) is None:
            from ...kernels.cpu._prepared import prepare_matrix

            weight = np.concatenate([self._adapted_weight(name) for name in names])
            bias = np.concatenate([self._float32(f"{name}.bias") for name in names])
            matrix = prepare_matrix(weight, bias, reduced=self.parameters.reduced)
            self._matrices[names] = matrix
        return matrix

    def _adapted_weight(self, name: str) -> np.ndarray:
        weight = self._float32(f"{name}.weight")
        if adapter := self.parameters.adapters.get(name):
            return weight + adapter.up.numpy() @ adapter.down.numpy() * np.float32(adapter.scale)
        return weight

    def _float32(self, name: str) -> np.ndarray:
        return self.parameters.tensors[name].numpy().astype(np.float32, copy=False)


def choose_layers(
    parameters: Parameters, inner_width: int, device: str, *, is_streamed: bool
) -> Layers:
    if device != CPU:
        return Layers(parameters, device, _GPU_BATCH_TOKENS)
    batch_tokens = _INNER_BYTES // (4 * max(inner_width, _LEAST_INNER_WIDTH))
    if is_streamed:
        return Layers(parameters, device, batch_tokens // 2)
    return PreparedLayers(parameters, batch_tokens)
