"""Copies within a GPU, to it, from it, and from one to another."""

from functools import partial
from typing import Any

import numpy as np

from ....tensor_io._cuda import upload
from ..._core import Step
from ._array import DeviceArray
from ._steps import Steps


def bind_copy(target: Any, source: Any) -> Step:
    if not isinstance(target, DeviceArray):
        return partial(_download, target, source)
    steps = Steps(target.gpu, held=[target, source])
    if not target.size:
        return steps
    if not isinstance(source, DeviceArray):
        _bind_upload(steps, target, np.asarray(source, target.dtype))
    elif source.gpu is target.gpu:
        steps.copy(target, source)
    else:
        with steps.output(target) as received:
            steps.then(_send_across, received, source)
    return steps


def _download(target: np.ndarray, source: DeviceArray) -> None:
    if target.size and target.flags.c_contiguous and source.is_row_major:
        source.gpu.copy(target.ctypes.data, source.pointer, source.nbytes)
        source.gpu.synchronize()
    else:
        target[...] = source.to_host()


def _bind_upload(steps: Steps, target: DeviceArray, source: np.ndarray) -> None:
    """What is broadcast on the host is sent once, and spread on the GPU."""
    distinct = source[(*(slice(None if stride else 1) for stride in source.strides), ...)]
    is_direct = distinct.shape == target.shape and target.is_row_major
    received = target if is_direct else steps.scratch(distinct.shape, target.dtype)
    steps.then(upload, target.gpu, distinct, received.pointer, owner=received)
    if not is_direct:
        steps.copy(target, received)


def _send_across(target: DeviceArray, source: DeviceArray) -> None:
    """Two GPUs' streams know nothing of each other, so the host keeps them in order."""
    source = source if source.is_row_major else source.copy()
    source.gpu.synchronize()
    target.gpu.copy(target.pointer, source.pointer, source.nbytes)
    target.gpu.synchronize()
