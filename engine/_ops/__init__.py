"""The built-in ops, each with its gradient, and the tape that calls those gradients.

Importing this registers the ops, and gives `Tensor` its operators.
"""

from typing import TYPE_CHECKING

from .._core import import_on_first_use
from . import _arrays, _elementwise, _networks
from . import _operators as _operators
from ._arrays import *  # noqa: F403
from ._elementwise import *  # noqa: F403
from ._networks import *  # noqa: F403
from ._tape import Tape, pull_back, record

if TYPE_CHECKING:
    from ._adamw import ADAMW_STEP, adamw_formula, adamw_step
    from ._all_reduce import ALL_REDUCE
    from ._fused import FUSED, Program, fuse
else:
    __getattr__ = import_on_first_use(
        globals(),
        {
            "_adamw": ["ADAMW_STEP", "adamw_formula", "adamw_step"],
            "_all_reduce": ["ALL_REDUCE"],
            "_fused": ["FUSED", "Program", "fuse"],
        },
    )

__all__ = [
    "ADAMW_STEP",
    "ALL_REDUCE",
    "FUSED",
    "Program",
    "Tape",
    "adamw_formula",
    "adamw_step",
    "fuse",
    "pull_back",
    "record",
]
__all__ += _arrays.__all__
__all__ += _elementwise.__all__
__all__ += _networks.__all__
