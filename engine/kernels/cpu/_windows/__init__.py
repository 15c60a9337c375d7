"""Convolution and pooling, for any number of axes. Importing this registers their kernels.

Tables of offsets say which elements meet, so no kernel knows of axes, strides or dilations.
"""

from . import _convolution, _pooling  # noqa: F401
