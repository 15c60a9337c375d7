"""NVIDIA's own compilers take every source. Neither needs a GPU."""

import ctypes
import importlib.metadata
import re
import shutil
import subprocess

import numpy as np
import pytest

import millpond.engine as mp
from millpond.engine.kernels.cuda._elementwise import fused_source
from millpond.engine.kernels.cuda._sources import EXACT, KERNELS, source_of
from millpond.tensor_io._cuda._driver import compiler_options
from tests.engine.cuda.cases import CASES
from tests.engine.cuda.emulator import stand_in

_FUSED = CASES["fused"][0]
SOURCES = {file: (source_of(file), names) for file, names in KERNELS.items()}
SOURCES["fused.cu"] = (
    fused_source(_FUSED.attrs["program"], tuple(x.dtype for x in _FUSED.inputs)),
    ["fused"],
)


def options_for(file):
    return compiler_options(exact=file in (*EXACT, "fused.cu"))


@pytest.mark.parametrize("file", SOURCES)
def test_every_kernel_in_a_source_is_listed(file):
    source, names = SOURCES[file]
    defined = re.findall(r"__global__ void (?:__launch_bounds__\(\d+\) )?(\w+)", source)
    assert set(defined) == {name.partition("<")[0] for name in names}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("file", SOURCES)
def test_nvcc_builds_for_ampere_and_hopper_with_operands_in_registers(file, tmp_path):
    source, names = SOURCES[file]
    used = ", ".join(f"(void*){name}" for name in names)
    (tmp_path / file).write_text(f"{source}\nvoid* kernels[] = {{{used}}};\n")
    options = ["--fatbin", "-gencode=arch=compute_80,code=[sm_80,sm_90]", "--resource-usage"]
    command = ["nvcc", *options_for(file), *options, "-ftz=true", "--Werror=all-warnings", file]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for target in ("sm_80", "sm_90"):
        assert done.stderr.count(f"' for '{target}'") == len(names)
    # The math library's sine keeps 40 bytes there; an array indexed at run time would take more.
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", done.stderr))) <= 48


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc") or []
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the package nvidia-cuda-nvrtc")
    paths = {file.name.partition(".so")[0]: str(file.locate()) for file in files}
    ctypes.CDLL(paths["libnvrtc-builtins"])
    return ctypes.CDLL(paths["libnvrtc"])


def build(nvrtc, source, names, options):
    """The PTX."""
    program, size, lowered = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_char_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source.cu", 0, None, None)
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    options = [*options, "-ftz=true", "--device-as-default-execution-space", "-arch=compute_90"]

    given = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), given)

    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    assert (status, log.value.decode()) == (0, "")
    for name in names:
        assert nvrtc.nvrtcGetLoweredName(program, name.encode(), ctypes.byref(lowered)) == 0
    nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
    nvrtc.nvrtcGetPTX(program, ptx := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return ptx.value.decode()


@pytest.mark.parametrize("file", SOURCES)
def test_nvrtc_builds_as_cupy_asks_it_to_with_no_headers(file, nvrtc):
    quickly = "--Ofast-compile=max"  # nvcc has tried the optimizer
    assert ".entry" in build(nvrtc, *SOURCES[file], [*options_for(file), quickly])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_fused_product_is_rounded_before_it_is_added(dtype, nvrtc, emulator, monkeypatch):
    built, make = [], stand_in.RawModule
    monkeypatch.setattr(stand_in, "RawModule", lambda **given: built.append(given) or make(**given))
    x = mp.tensor(np.ones(2**14, dtype), "cuda:0")
    mp.function(lambda a, b: a * b - mp.square(b) + a)(x, x + 1)
    (fused,) = [each for each in built if each["name_expressions"] == ("fused",)]

    ptx = build(nvrtc, fused["code"], ["fused"], fused["options"])

    # An instruction that names no rounding may be joined to its neighbour later, by ptxas.
    arithmetic = re.findall(r"\b((?:fma|mul|add|sub)(?:\.rn)?)(?:\.ftz)?\.f(?:32|64)", ptx)
    assert set(arithmetic) == {"mul.rn", "add.rn", "sub.rn"}


@pytest.mark.parametrize("file", SOURCES)
def test_cupy_builds_machine_code_and_finds_every_kernel_in_it(file, monkeypatch):
    compiler = pytest.importorskip("cupy.cuda.compiler")
    name = "_get_arch_for_options_for_nvrtc"  # whose cache is all that would ask for a GPU
    monkeypatch.setattr(compiler, name, getattr(compiler, name).__wrapped__)
    source, names = SOURCES[file]
    options = (*options_for(file), "-ftz=true")
    cubin, symbols = compiler.compile_using_nvrtc(source, options, "90", name_expressions=names)
    assert [name for name in names if f".text.{symbols[name]}".encode() not in cubin] == []
