"""A checkpoint's headers as plain JSON values."""

import math
from typing import Any

import numpy as np

from .._layout import Placeholder
from .._loading import Checkpoint, CheckpointInternals


def summarize(checkpoint: Checkpoint) -> dict[str, Any]:
    specs, internals = checkpoint.specs, CheckpointInternals(checkpoint)
    return {
        "url": internals.url,
        "format": internals.format,
        "version": checkpoint.version,
        "tensor_count": len(specs),
        "parameters": sum(spec.size for spec in specs.values()),
        "bytes": sum(spec.stored_bytes for spec in specs.values()),
        "tensors": {
            name: {
                "dtype": spec.dtype.name,
                "shape": list(spec.shape),
                "bytes": spec.stored_bytes,
                "quantization": spec.quantization,
            }
            for name, spec in specs.items()
        },
        "metadata": plain_json(dict(checkpoint.metadata)),
    }


def plain_json(value: Any) -> Any:
    """The value in JSON's types, with text for whatever JSON lacks."""
    match value:
        case dict():
            return {str(plain_json(key)): plain_json(item) for key, item in value.items()}
        case list() | tuple() | frozenset():
            return [plain_json(item) for item in value]
        case np.ndarray():
            return plain_json(value.tolist()) if value.size else []
        case bytes():
            return value.decode(errors="backslashreplace")
        case str():
            return value.encode(errors="backslashreplace").decode()
        case Placeholder():
            return plain_json(f"<{value.name}>")
        case int() if value.bit_length() > 1024:
            return hex(value)  # Python refuses to write very long decimals
        case float() if not math.isfinite(value):
            return str(value)
        case None | int() | float():
            return value
    return str(value)
