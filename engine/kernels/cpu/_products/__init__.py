"""Matrix products. Importing this registers the kernels of linear layers and of experts."""

from . import _adapters, _experts, _linear  # noqa: F401
