"""From a kernel's emitter to the address of its machine code."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from .....cache._base import ForkBarrier
from . import _object_cache
from ._target import HALVES_SYMBOL, Target, host

# An emitter, `emit(code, *options)`, followed by the options. Their repr must identify them.
Kernel: TypeAlias = tuple[Callable[..., None], *tuple[Any, ...]]

_CPU_KERNELS = Path(__file__).parent.parent

_addresses: dict[Kernel, int] = {}
_lock = ForkBarrier()  # guards LLVM, which a fork must not catch half-way


def address_of(kernel: Kernel) -> int:
    """Compiles the kernel, unless this or an earlier process has. The code is never unloaded."""
    if address := _addresses.get(kernel):
        return address
    with _lock:
        if kernel not in _addresses:
            _addresses[kernel] = load(kernel, host())
        return _addresses[kernel]


def load(kernel: Kernel, target: Target) -> int:
    import llvmlite
    import llvmlite.binding as llvm

    emit, *options = kernel
    identity = (emit.__module__, emit.__qualname__, options, target, llvmlite.__version__)
    digest = xxhash.xxh3_128_hexdigest(repr((identity, _source_digest(emit.__module__))).encode())
    name = f"{emit.__name__.strip('_<>')}_{digest}"
    engine = _engine()
    if address := engine.get_function_address(name):
        return address
    if (code := _object_cache.recall(name)) is None:
        code = compile_object(kernel, name, target)
        _object_cache.remember(name, code)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def compile_object(kernel: Kernel, name: str, target: Target) -> bytes:
    import llvmlite.binding as llvm

    from ._code import Code

    emit, *options = kernel
    code = Code(name, target)
    emit(code, *options)
    machine = _machine(target)
    module = llvm.parse_assembly(code.finish())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Emitters vectorize and unroll for themselves, so a few cheap passes do as well as all.
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes.run(module.get_function(name), builder)
    return machine.emit_object(module)


def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        reloc="static" if target.is_x86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host()))
    engine.close = lambda: None  # workers are still running its code when the interpreter exits
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    llvm.add_symbol(HALVES_SYMBOL, halves.ctypes.data)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(halves))  # for the same reason
    return engine


@functools.cache
def _source_digest(module: str) -> str:
    """Changes when an emitter in this module, or any of the CPU kernels' files, does."""
    if module != __name__:
        path = getattr(sys.modules[module], "__file__", None)
        own = Path(path).read_bytes() if path and os.path.isfile(path) else os.urandom(16)
        return _source_digest(__name__) + xxhash.xxh3_128_hexdigest(own)
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, _sources(_CPU_KERNELS))))


def _sources(folder: Path) -> Iterator[Path]:
    """At any depth. An install without sources has .pyc files in their places."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield Path(entry)
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(Path(entry))
