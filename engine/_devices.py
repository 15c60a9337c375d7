"""Device names. A tensor carries one, and kernels are looked up by its type."""

import re

CPU = "cpu"

_NAME = re.compile(r"(?:/device:|/)?([a-z]+)(?::(\d+))?")


def list_devices() -> list[str]:
    """The devices on which tensors can be placed."""
    return [CPU]


def resolve_device(name: str) -> str:
    """The listed device that `name` means: "cpu", "CPU:0" and "/device:CPU:0" are the same."""
    if name == CPU:
        return CPU
    if (match := _NAME.fullmatch(str(name).lower())) and match[1] == CPU and not int(match[2] or 0):
        return CPU
    raise ValueError(
        f"device {name!r} is not available; this installation has {', '.join(list_devices())}"
    )


def device_type(device: str) -> str:
    return device.partition(":")[0]
