"""Optional dependencies, whose absence is reported by the extra that brings them."""

import importlib
from types import ModuleType


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as cause:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed; "
            f"install millpond with its [{extra}] extra"
        ) from cause
