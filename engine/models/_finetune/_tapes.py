"""Less memory for the activations that a tape holds until the backward pass."""

import functools
from collections.abc import Callable, Sequence

from ... import _ops
from ..._core import CPU, Tensor, Weight, run_now
from ..._ops import Tape

_ACTIVATIONS = {_ops.ACTIVATE, _ops.GATED}
# Their results are over a third of a layer's activations, and take a fiftieth of its time.
_QUICK_OPS = {_ops.NORMALIZE, _ops.ROPE, *_ACTIVATIONS}


def lighten(tape: Tape, since: int, *, but: Tensor, reduced: bool) -> None:
    """Replaces results, in the entries from `since` on, with handles that make them again.

    Of those results only `but` may be used afterwards. If `reduced`, the widest that cannot be
    made again quickly, which are the activation's inputs, are kept in bfloat16.
    """
    entries, stand_ins = tape.entries[since:], dict[Tensor, Tensor]()
    widest = {x for it in entries if reduced and it.op in _ACTIVATIONS for x in it.inputs}
    for index, entry in enumerate(entries, since):
        op, given, outputs, attrs = entry
        inputs = [stand_ins.get(each, each) for each in given]
        if outputs[0] is but:
            pass
        elif op in _QUICK_OPS or (op.view and given[0] in stand_ins):  # a view keeps its array
            again = functools.cache(functools.partial(run_now, op, inputs, attrs, ""))
            stand_ins |= {it: _handle(it, again, place) for place, it in enumerate(outputs)}
        elif (first := outputs[0]) in widest and not op.view and first.device == CPU:
            again = functools.partial(_cast, _cast([first], "bfloat16"), first.dtype.name)
            stand_ins[first] = _handle(first, functools.cache(again), 0)
        outputs = [stand_ins.get(each, each) for each in outputs]
        tape.entries[index] = entry._replace(inputs=inputs, outputs=outputs)
    tape.tracked.update([new for old, new in stand_ins.items() if old in tape.tracked])
    tape.tracked.difference_update(stand_ins)


def _cast(inputs: Sequence[Tensor], dtype: str) -> Sequence[Tensor]:
    """As a fused op, it runs on the engine's threads."""
    return run_now(_ops.FUSED, inputs, {"program": (("cast", (0,), dtype),)}, "")


def _handle(like: Tensor, results: Callable[[], Sequence[Tensor]], place: int) -> Tensor:
    spec = {"dtype": like.dtype, "shape": like.shape, "device": like.device}
    return Weight(lambda: results()[place]._storage(), resident=False, **spec)
