"""Matrix products. Importing this registers the linear layer's kernel."""

from . import _linear  # noqa: F401
