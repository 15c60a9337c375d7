"""The processor that kernels are compiled for."""

import functools
from typing import NamedTuple

HALVES_SYMBOL = "millpond_halves"  # a table that every kernel may read: each float16 as float32


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # LLVM's spelling: "+avx2,-avx512f,..."
    lanes: int  # float32 values in a vector register
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_halves(self) -> bool:
        return not self.is_x86 or self.has("f16c")


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on macOS the CPU's name alone implies them
        features = ""
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, 4, 32)
    if not target.is_x86:
        return target
    if target.has("avx512f"):
        return target._replace(lanes=16)
    return target._replace(lanes=8 if target.has("avx") else 4, registers=16)
