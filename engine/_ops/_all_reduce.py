"""The op that stands for `all_reduce` in a `Function`, until a call supplies the members."""

from typing import Any, NoReturn

from .._core import Op, register_op


def _without_members(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "all_reduce ran on a plain tensor; call its function with a parallel one, "
        "and keep it out of that function's loops and branches"
    )


ALL_REDUCE = register_op(
    Op("all_reduce", _without_members, inputs=("x",), any_rank=True, any_device=True)
)
