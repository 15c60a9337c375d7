"""Optimizers and gradient clipping. All are pure functions of tensors, so they can be traced."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from .. import _ops
from .._core import (
    FLOAT32,
    FLOAT64,
    INT64,
    DTypeError,
    Tensor,
    accumulator,
    as_tensor,
    device_type,
    flatten,
    flatten_like,
    is_float,
    promote,
    tree_map,
    unflatten,
)
from .._ops import adamw_formula, adamw_step

LearningRate = float | Callable[[Tensor], Any]
State = dict[str, Any]


def _require_at_least_zero(**values: Any) -> None:
    for name, value in values.items():
        if not callable(value) and not value >= 0:  # written this way to reject NaN too
            raise ValueError(f"{name} is {value!r}; set it to 0 or more")


@dataclass(frozen=True)
class _Optimizer:
    learning_rate: LearningRate

    def _slot_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def init(self, parameters: Any) -> State:
        """The state before the first step: a count, and trees nested like `parameters`."""

        def zeros(parameter: Any) -> Tensor:
            value = as_tensor(parameter)
            return _ops.zeros_like(value, accumulator(value.dtype))

        slots = {name: tree_map(zeros, parameters) for name in self._slot_names()}
        step = as_tensor(0, INT64)
        for leaf in flatten(parameters)[0][:1]:
            step = as_tensor(leaf)._beside(step)
        return {"step": _ops.copy(step), **slots}

    def update(self, parameters: Any, gradients: Any, state: State) -> tuple[Any, State]:
        """The parameters and the state after one step."""
        leaves, structure = flatten(parameters)
        step, names = as_tensor(state["step"]), self._slot_names()
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        rule = self._rule(as_tensor(rate, FLOAT64), _ops.astype(step + 1, FLOAT64))
        columns = [flatten_like(structure, state[name], f"state[{name!r}]") for name in names]
        given = flatten_like(structure, gradients, "gradients")
        rows = []
        for leaf, (path, gradient), *slots in zip(leaves, given, *columns, strict=True):
            parameter = as_tensor(leaf)
            wide = _ops.astype(parameter, accumulator(parameter.dtype))
            checked = _ops.astype(_checked(gradient, parameter, path), wide.dtype)
            updated, *kept = rule(wide, checked, *(as_tensor(slot) for _, slot in slots))
            rows.append([_ops.astype(updated, parameter.dtype), *kept])
        trees = [unflatten(structure, [row[n] for row in rows]) for n in range(len(names) + 1)]
        return trees[0], {"step": step + 1, **dict(zip(names, trees[1:], strict=True))}

    def _rule(self, rate: Tensor, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        """(parameter, gradient, *slots) -> (parameter, *slots), for step number `count`."""
        raise NotImplementedError


def _checked(gradient: Any, parameter: Tensor, path: str) -> Tensor:
    if not is_float(parameter.dtype):
        raise DTypeError(f"the parameter for {path} is {parameter.dtype}, and cannot be trained")
    if gradient is None:
        raise ValueError(
            f"{path} is None: the loss does not depend on that parameter, so it cannot be "
            "trained. Leave it out of the parameters"
        )
    gradient = as_tensor(gradient)
    if gradient.shape != parameter.shape:
        raise ValueError(f"{path} is {gradient.spec}, but its parameter is {parameter.spec}")
    return gradient


@dataclass(frozen=True, kw_only=True)
class SGD(_Optimizer):
    """Gradient descent. The learning rate is a number, or a function of the steps taken so far."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0  # added to the gradient

    def __post_init__(self) -> None:
        _require_at_least_zero(
            learning_rate=self.learning_rate, momentum=self.momentum, weight_decay=self.weight_decay
        )
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")

    def _slot_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _rule(self, rate: Tensor, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        def rule(parameter: Tensor, gradient: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
            if self.weight_decay:
                gradient = gradient + parameter * self.weight_decay
            if slots:
                slots = (slots[0] * self.momentum + gradient,)
                gradient = gradient + slots[0] * self.momentum if self.nesterov else slots[0]
            return parameter - gradient * _ops.astype(rate, parameter.dtype), *slots

        return rule


@dataclass(frozen=True, kw_only=True)
class AdamW(_Optimizer):
    """Adam with decoupled weight decay. The learning rate is as for `SGD`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        _require_at_least_zero(
            learning_rate=self.learning_rate, eps=self.eps, weight_decay=self.weight_decay
        )
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas is {self.betas}; give two numbers from 0 up to but not 1")

    def _slot_names(self) -> tuple[str, ...]:
        return ("mean", "variance")

    def _rule(self, rate: Tensor, count: Tensor) -> Callable[..., tuple[Tensor, ...]]:
        first, second = self.betas
        factors = [1 - rate * self.weight_decay, rate / (1 - first**count)]
        factors.append(_ops.rsqrt(1 - second**count))
        in_dtype = {dtype: [x.astype(dtype) for x in factors] for dtype in (FLOAT32, FLOAT64)}
        stacked = cache(lambda dtype, device: _ops.stack(in_dtype[dtype]).to(device))

        def rule(
            parameter: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor
        ) -> tuple[Tensor, ...]:
            operands = parameter, gradient, mean, variance
            if device_type(parameter.device) == "cuda":
                shared = stacked(parameter.dtype, parameter.device)
                return tuple(adamw_step(*operands, shared, betas=self.betas, eps=self.eps))
            shared = in_dtype[parameter.dtype]
            return tuple(adamw_formula(*operands, shared, betas=self.betas, eps=self.eps))

        return rule


def global_norm(tree: Any) -> Tensor:
    """The Euclidean norm of all the tensors in `tree` taken as one vector."""
    leaves = [as_tensor(leaf) for leaf in flatten(tree)[0]]
    wide = [_ops.astype(leaf, promote(leaf.dtype, FLOAT32)) for leaf in leaves]
    squares = [_ops.sum(leaf * leaf) for leaf in wide]
    return _ops.sqrt(_ops.add_n(squares or [0.0]))


def clip_by_global_norm(gradients: Any, max_norm: float) -> tuple[Any, Tensor]:
    """The gradients scaled down together to a norm of at most `max_norm`, and their old norm."""
    _require_at_least_zero(max_norm=max_norm)
    norm = global_norm(gradients)
    scale = _ops.where(norm <= max_norm, 1, max_norm / norm)
    return tree_map(lambda leaf: (scale * leaf).astype(as_tensor(leaf).dtype), gradients), norm


def clip_by_value(gradients: Any, limit: float) -> Any:
    """The gradients with each element limited to [-limit, limit]."""
    _require_at_least_zero(limit=limit)
    return tree_map(lambda leaf: _ops.clip(leaf, -limit, limit), gradients)
