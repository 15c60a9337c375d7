"""Kernels for NVIDIA GPUs. Importing this registers them, and needs neither CuPy nor a GPU."""

from . import _arranging as _arranging
from . import _attention as _attention
from . import _elementwise as _elementwise
from . import _experts as _experts
from . import _indexing as _indexing
from . import _layers as _layers
from . import _products as _products
from . import _random as _random
from . import _recurrent as _recurrent
from . import _reductions as _reductions
from . import _windows as _windows
from ._backend import backends

__all__ = ["backends"]
