"""The CUDA sources: which kernels each holds, and the numbers that its enums give to names."""

import re
from functools import cache
from importlib import resources
from typing import Any

from ....tensor_io._cuda import Gpu

_REALS = ("float", "double")
_NUMBERS = (*_REALS, "i64", "u64")
_WEIGHTS = ("FLOAT32", "BFLOAT16", "FLOAT16")
HEAD_SIZES = (64, 128, 256)
ROWS_AT_ONCE = 4


def _instances(names: str, arguments: tuple[Any, ...]) -> list[str]:
    return [f"{name}<{argument}>" for name in names.split() for argument in arguments]


KERNELS = {
    "arrays.cu": [
        *_instances("map reduce scan merge_runs scatter", _NUMBERS),
        *("gather", "compact", "whole_product"),
    ],
    "attention.cu": [
        *_instances("attend query_gradient key_value_gradients decode finish_decode", HEAD_SIZES),
        "append",
    ],
    "experts.cu": [
        *_instances("top_k route_shares mix_experts expert_product", _REALS),
        *_instances("expert_matvec", (*_WEIGHTS, "UINT8")),
    ],
    "layers.cu": [
        *_instances("normalize normalize_backward softmax cross_entropy embedding rope", _REALS),
        *_instances("activate gated activate_backward adamw_step", _REALS),
    ],
    "products.cu": [
        *(f"matvec<{each}, {rows}>" for each in (*_WEIGHTS, "UINT8") for rows in (1, ROWS_AT_ONCE)),
        *_instances("vecmat", _WEIGHTS),
        *("split_bfloat", "dequantize"),
    ],
    "random.cu": ["random_uniform", "random_normal", "random_integers"],
    "recurrent.cu": [*_instances("causal_conv delta_rule", _REALS), "keep_last_tokens"],
}
EXACT = ("arrays.cu", "random.cu")  # whose arithmetic is NumPy's, bit for bit
_FILES = {name: file for file, names in KERNELS.items() for name in names}


@cache
def _read(file: str) -> str:
    return (resources.files(__name__.rpartition(".")[0]) / "sources" / file).read_text("utf-8")


def expand(text: str, included: set[str] | None = None) -> str:
    """With each header written in once, so that CuPy's cache notices a change to any of them."""
    seen = set() if included is None else included

    def header(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return expand(_read(match[1]), seen)

    return re.sub(r'#include "(.+)"', header, text)


def source_of(file: str) -> str:
    return expand(_read(file))


@cache
def enum(file: str, name: str) -> dict[str, int]:
    """Each member's number, by its name in lower case."""
    (members,) = re.findall(rf"enum {name} {{(.*?)}}", _read(file), re.DOTALL)
    return {member.strip().lower(): number for number, member in enumerate(members.split(","))}


@cache
def _module(gpu: Gpu, file: str) -> dict[str, Any]:
    return gpu.compile(source_of(file), KERNELS[file], exact=file in EXACT)


def find_kernel(gpu: Gpu, name: str) -> Any:
    return _module(gpu, _FILES[name])[name]
