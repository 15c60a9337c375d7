"""Linear attention's convolution and delta rule."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._ops import DELTA_NORM_EPSILON
from ._arguments import c_type, flat
from ._layers import as_floats
from ._steps import Arrays, Steps, binds, ceil_div

_MAX_KEY_SIZE = 256  # a warp holds a column of the state in its registers


@contextmanager
def _state(steps: Steps, given: Arrays) -> Iterator[tuple[Any, ...]]:
    """The state, if there is one, as `Floats` that kernels may change."""
    dense = steps.dense(given[0]) if given else None
    yield flat(dense)
    if dense is not None and dense is not given[0]:
        steps.copy(given[0], dense)


@binds("causal_conv", "cached_causal_conv")
def _causal_conv(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    (out,), (x, weight) = outputs, as_floats(steps, inputs[:2])
    (batch, tokens, channels), taps = out.shape, inputs[1].shape[1]
    with _state(steps, inputs[2:]) as state:
        history = x, state, tokens, channels, taps
        steps.spread(f"causal_conv<{c_type(out.dtype)}>", out.size, history, weight, out, out.size)
        if inputs[2:]:
            steps.spread("keep_last_tokens", batch * channels, history, batch * channels)


@binds("delta_rule", "cached_delta_rule")
def _delta_rule(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, key_heads: int, tiled: bool = False
) -> None:
    (out,), (batch, tokens, heads) = outputs, inputs[3].shape
    key_size, value_size = inputs[1].shape[2] // key_heads, out.shape[2] // heads
    if key_size > _MAX_KEY_SIZE:
        raise NotImplementedError(
            f"on a GPU the delta rule's keys may have {_MAX_KEY_SIZE} features, and these have "
            f"{key_size}; use the CPU"
        )
    sizes = batch, tokens, heads, key_heads, key_size, value_size, tiled
    with _state(steps, inputs[7:]) as state:
        given = *as_floats(steps, inputs[:7]), state, *sizes, DELTA_NORM_EPSILON
        grid = [ceil_div(batch * out.shape[2], 4)]
        steps.launch(f"delta_rule<{c_type(out.dtype)}>", grid, 128, given, out)
