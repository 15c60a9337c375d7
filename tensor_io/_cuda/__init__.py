"""GPUs, as far as moving bytes and launching kernels go. The loader and the engine share them."""

from ._driver import Gpu, Matrices, Memory, find_gpus, open_gpu
from ._staging import upload

__all__ = ["Gpu", "Matrices", "Memory", "find_gpus", "open_gpu", "upload"]
