"""For every op, inputs that reach each branch and edge of its kernels."""

from typing import Any, NamedTuple

import numpy as np

import millpond.engine as mp
from millpond.engine._ops import ENCODINGS

F16, BF16, F32, F64 = map(np.dtype, (np.float16, mp.bfloat16, np.float32, np.float64))
FLOATS = [F16, BF16, F32, F64]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
BOOL, I64 = np.dtype(bool), np.dtype(np.int64)
DTYPES = [*FLOATS, *INTEGERS, BOOL]
ONE_OF_EACH = [BF16, F32, F64, np.dtype(np.int16), np.dtype(np.uint64)]  # type to compute in

random = np.random.default_rng(0)


class Case(NamedTuple):
    inputs: tuple[np.ndarray, ...]
    attrs: dict[str, Any]


CASES: dict[str, list[Case]] = {}


def add(name, *inputs, **attrs):
    CASES.setdefault(name, []).append(Case(tuple(map(np.asarray, inputs)), attrs))


def draw(*shape, dtype=F32, scale=1.0):
    if dtype in FLOATS:
        return np.asarray(random.standard_normal(shape) * scale).astype(dtype)
    low, high = {"b": (0, 2), "i": (-9, 9), "u": (0, 9)}[dtype.kind]
    return np.asarray(random.integers(low, high, shape)).astype(dtype)


def edges(dtype):
    if dtype in FLOATS:
        values = [0, -0.0, 0.5, 1, -1, 1.5, 2.5, -2.5, 0.3, 7, -30, np.inf, -np.inf, np.nan]
        return np.array(values).astype(dtype)
    if dtype == BOOL:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    signed = [-1, -7, limits.min] if limits.min else []
    return np.array([0, 1, 2, 3, 7, limits.max, *signed], dtype)


def _elementwise():
    for op in map(mp.get_op, mp.list_ops()):
        if not op.elementwise or op.name in ("cast", "where") or op.name.startswith("test_"):
            continue
        for dtype in DTYPES:
            x = edges(dtype)
            y = x[x >= 0] if op.name == "power" and dtype in INTEGERS else x
            try:
                op.dtype(*[dtype] * len(op.inputs))
            except TypeError:
                continue
            add(op.name, *([x] if len(op.inputs) == 1 else [x[:, None], y]))
    add("add", draw(70, 1, 9), draw(50, 1))  # more elements than threads
    add("add", draw(0, 3), draw(3))
    add("add", draw(), draw())
    for dtype in DTYPES:
        add("where", draw(3, 1, dtype=BOOL), edges(dtype), edges(dtype)[::-1])
        for target in DTYPES:
            is_defined = dtype not in FLOATS or target not in INTEGERS
            x = edges(dtype) if is_defined else np.array([0, 0.9, 1.5, 100]).astype(dtype)
            add("cast", x, dtype=target)
    add("cast", 1 + np.arange(16, dtype=F32) / 1024, dtype=BF16)  # ties round to even
    for dtype, count in [(BF16, 4), (F32, 1), (I64, 2)]:
        add("add_n", *(draw(5, 3, dtype=dtype) for _ in range(count)))
    program = (
        ("multiply", (0, 1), "float32"),
        ("greater", (2, 1), "bool"),
        ("invert", (3,), "bool"),
        ("cast", (2,), "bfloat16"),
        ("cast", (5,), "float32"),
        ("tanh", (6,), "float32"),
        ("where", (4, 7, 0), "float32"),
    )
    add("fused", draw(40, 9), draw(9), program=program)


def _arranging():
    for dtype in (BOOL, BF16, I64):
        x = draw(2, 3, 4, dtype=dtype)
        add("copy", x)
        add("update_slice", x, x[0, 0, :2], key=(1, (None, None, None), (3, 0, -2)))
        add("concatenate", x, x[:, :0], x[:, :2], axis=1)
        add("split", x, sections=(1, 1, 3), axis=2)
        add("pad", x, widths=((0, 1), (2, 0), (1, 1)), value=1)
    x = draw(2, 3, 4)
    add("pad", x, widths=((0, 0), (0, 0), (1, 0)), value=-np.inf)
    add("shape", x)
    add("slice", x, key=(-1, None, (None, None, -1), (1, None, 2)))
    add("slice", x, key=((5, None, None), 0, 0))
    add("transpose", x, axes=(2, 0, 1))
    for shape in [(6, 4), (2, 12), (2, 3, 2, 1, 2), (-1,)]:
        add("reshape", x, shape=shape)
    add("reshape_like", x, draw(4, 6))
    add("reshape_to", x, [-1, 8])
    add("broadcast_to", x[:, :1], shape=(2, 2, 5, 4))
    add("broadcast_like", x[0, 0], x)
    add("broadcast_to_sizes", x[0, 0], [3, 4])
    for bounds in [(2, 300, 7), (5, -5, -3), (3, 1, 1), (0.0, 1.0, 0.3)]:
        add("arange", *bounds)
    window = ((2, 2, 1), (2, 1, 2))
    add("patches", draw(2, 2, 5, 4), window=window)
    add("add_patches", draw(2, 2, 5, 4, dtype=BF16), draw(2, 2, 4, 2, 2, dtype=BF16), window=window)
    pooling = {"window": window, "widths": ((1, 0), (0, 0))}
    for name in ("max_pool", "avg_pool"):
        add(name, draw(2, 2, 5, 4), **pooling)
        add(f"{name}_backward", draw(2, 2, 5, 4).round(), draw(2, 2, 3, 2), of=(0,), **pooling)
    x, weight, result = draw(2, 4, 5, 4), draw(6, 2, 2, 2), draw(2, 6, 3, 2)
    add("convolution", x, weight, draw(6), groups=2, **pooling)
    add("convolution_input", weight, result, lengths=(5, 4), groups=2, **pooling)
    add("convolution_weight", x, result, groups=2, **pooling)


def _reductions():
    layouts = [((3, 40, 5), axis) for axis in [None, (0,), (1,), (2,), (0, 2), ()]]
    layouts += [((5000,), None), ((300, 40), (0,)), ((), None)]
    for name in ("sum", "prod", "max", "min", "any", "all", "argmax", "argmin"):
        dtypes = [BOOL] if name in ("any", "all") else ONE_OF_EACH
        for number, (shape, axis) in enumerate(layouts * 2):
            x = draw(*shape, dtype=dtypes[number % len(dtypes)])
            if name == "prod":
                x = (1 + x / 64).astype(x.dtype) if x.dtype in FLOATS else x | 1
            elif x.dtype == BOOL:
                x = (random.random(shape) < 0.02) ^ (name == "all")
            axis = (axis[0] if axis else None) if name.startswith("arg") else axis
            add(name, x, axis=axis, keepdims=number % 3 == 0)
        if dtypes != [BOOL]:
            add(name, [[1, np.nan, 3, np.nan], [-np.inf] * 4], axis=-1, keepdims=False)
        if name in ("sum", "prod", "any", "all"):
            add(name, draw(3, 0, dtype=dtypes[0]), axis=(1,), keepdims=False)
    add("sum_like", draw(2, 3, 4), draw(3, 1))
    for dtype in ONE_OF_EACH:
        add("cumsum", draw(2, 2100, dtype=dtype), axis=1)
        add("cumsum", draw(33, 2, 2, dtype=dtype), axis=0)
        add("argsort", draw(2, 77, 2, dtype=F32 if dtype == BF16 else dtype), axis=1)
    add("argsort", np.tile(edges(F32), 2), axis=0)
    add("argsort", draw(3, 1), axis=1)


def _indexing():
    rows, columns = np.array([[3], [-1], [0], [3]], np.int32), np.array([0, -2, 2], np.int8)
    for dtype in [*ONE_OF_EACH, BOOL]:
        x = draw(5, 3, 2, dtype=dtype)
        add("gather", x, rows, columns)
        add("gather", x, np.uint8(4))
        for name in ("scatter", "scatter_add"):
            add(name, x, draw(4, 3, 2, dtype=dtype), rows, columns)
            add(name, x, draw(70, 3, 2, dtype=dtype), random.integers(-5, 5, 70))
        add("nonzero", x > 0)
    add("gather", draw(5, 3), rows[:0])
    add("scatter_add", draw(5, 3), draw(0, 1, 3), rows[:0])
    for x in (draw(3, 500), np.zeros(4), draw(0, 2), edges(F32)):
        add("nonzero", x * (x < 0))


def _random_numbers():
    for dtype, count in [(F16, 5), (BF16, 6), (F32, 1), (F32, 50_001), (F64, 300)]:
        add("random_uniform", [7, -3], np.zeros(count, dtype))
    for dtype, count in [(BF16, 12), (F32, 25_001), (F64, 300)]:
        add("random_normal", 5, np.zeros(count, dtype))
    add("random_integers", 5, np.zeros((5, 5001), np.int16), low=-3, high=1000)
    add("random_integers", 5, np.zeros(9, BOOL), low=0, high=2)
    add("random_integers", 5, np.zeros(99, I64), low=-(2**63), high=2**63)
    add("random_integers", 5, np.zeros(99, np.uint64), low=2**61, high=2**64 - 12345)


def quantized(rows, depth, encoding):
    """Random blocks whose 16-bit scales are finite and small."""
    values, size = ENCODINGS[encoding]
    blocks = random.integers(0, 256, (rows * depth // values, size), np.uint8)
    places = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": []}
    for place in places.get(encoding, [0, 2] if encoding.endswith(("_1", "_K")) else [0]):
        scales = draw(len(blocks), 1, dtype=F16, scale=2e-4 if values > 32 else 2e-3)
        blocks[:, place : place + 2] = scales.view(np.uint8)
    if encoding == "MXFP4":
        blocks[:, 0] = random.integers(118, 124, len(blocks))
    return blocks.reshape(rows, -1)


def stored(rows, depth, kind, block=None):
    """A matrix of any type or encoding, followed by its scales if those lie apart."""
    if not isinstance(kind, str):
        return [draw(rows, depth, dtype=kind, scale=max(depth, 1) ** -0.5)]
    if kind in ENCODINGS:
        return [quantized(rows, depth, kind)]
    if kind == "MXFP4_SPLIT":
        exponents = random.integers(118, 124, (rows, depth // 32), np.uint8)
        return [random.integers(0, 256, (rows, depth // 2), np.uint8), exponents]
    levels = random.integers(0, 256, (rows, depth), np.uint8)
    sizes = -(-rows // block[0]), -(-depth // block[1])
    scales = draw(*sizes, dtype=BF16 if block[0] == 1 else F32, scale=1e-3)
    return [np.where(levels & 127 == 127, 1, levels).astype(np.uint8), scales]


def storage(kind, block=None):
    attrs = {"encoding": kind} if isinstance(kind, str) else {}
    return attrs | ({"block": block} if block else {})


# A depth, an encoding and its block. FP8's rows and blocks need not be whole pieces.
ENCODED = [(512, encoding, None) for encoding in (*ENCODINGS, "MXFP4_SPLIT")]
ENCODED += [(296, "FP8", (2, 128)), (40, "FP8", (3, 12)), (27, "FP8", (1, 27))]


def _products():
    shapes = [((3, 4), (4, 5)), ((2, 1, 3, 4), (3, 4, 1)), ((1, 1), (5, 1, 2)), ((3, 0), (0, 2))]
    for dtype in [*FLOATS, np.dtype(np.int8), BOOL]:
        for a, b in shapes:
            add("matmul", draw(*a, dtype=dtype), draw(*b, dtype=dtype))

    def linear(rows, depth, columns, dtype, extras=(), x=F32, transposed=True, **how):
        weight, *scales = stored(columns, depth, how.get("encoding", dtype), how.get("block"))
        sizes = {"bias": [columns], "addend": [1, rows, columns], "narrow": [1, rows, 4]}
        others = [
            draw(*sizes.get(name, [columns, 4]), dtype=dtype if name == "bias" else F32)
            for name in extras
        ]
        attrs = {"transposed": transposed, "extras": extras, "scale": 0.5 if extras else 1.0}
        attrs |= how | {"extras": ("scales",) * len(scales) + extras}
        given = draw(1, rows, depth, dtype=x), weight if transposed else weight.T
        add("linear", *given, *scales, *others, **attrs)

    everything = ("bias", "addend", "narrow", "up")
    for dtype in (F16, BF16, F32):
        linear(1, 1064, 9, dtype)  # a second round of loads, and a last column with no partner
        linear(6, 72, 24, dtype, everything)
        linear(2, 200, 40, dtype, ("bias",), transposed=False)
        linear(1, 30, 7, dtype, ("addend",))  # rows that are not whole pieces
        linear(20, 40, 12, dtype, everything)
        linear(20, 40, 12, dtype, transposed=False)
    linear(3, 16, 8, BF16, x=BF16)
    linear(20, 16, 8, BF16, ("bias",), x=F16)
    linear(3, 16, 8, BF16, ("bias", "addend"), x=F64)
    linear(3, 0, 8, F32)
    linear(3, 0, 8, F32, ("bias",))
    for depth, *how in ENCODED:
        for rows in (1, 5, 17):
            linear(rows, depth, 5, F32, ("bias",), **storage(*how))
        table, *scales = stored(4, depth, *how)
        add("quantized_rows", table, [[3, 0, 3]], *scales, **storage(*how))
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    add("quantized_rows", levels, np.arange(16), draw(1, 1), **storage("FP8", (16, 16)))
    linear(2, 32, 3, F32, x=F64, encoding="Q8_0")


def _experts():
    for dtype, experts, k in [(F32, 5, 2), (BF16, 40, 35), (F64, 3, 3)]:
        logits = draw(2, 3, experts, dtype=dtype)
        add("top_k", logits, k=k)
        choices = np.argsort(random.random(logits.shape))[..., :k].astype(np.int32)
        for normalize in (False, True):
            add("route_shares", logits, choices, normalize=normalize)
        answers, shares = draw(2, 3, k, 7, dtype=dtype), draw(2, 3, k, dtype=dtype)
        add("mix_experts", answers, shares, scale=1.0)
        add("mix_experts", answers, shares, draw(2, 3, 7), scale=0.25)
    add("top_k", np.array([1, np.nan, 1, np.inf, -np.inf, 3], F32), k=6)

    def product(tokens, depth, columns, *how, x=F32, transposed=True, is_stack=True, bias=False):
        each = [stored(*(columns, depth)[:: 1 if transposed else -1], *how) for _ in range(3)]
        lists = list(zip(*each, strict=True))
        weights = map(np.stack, lists) if is_stack else (it for own in lists for it in own)
        choices = random.integers(0, 3, (tokens, 2))
        choices[0, 0], choices[-1, 0] = -1, 3  # which name no expert
        rows = draw(*((tokens, depth) if is_stack else (tokens, 2, depth)), dtype=x)
        given = [rows, choices, *[draw(3, columns, dtype=BF16)] * bias, *weights]
        attrs = {"transposed": transposed, "extras": ("bias",) * bias, **storage(*how)}
        add("expert_linear", *given, **attrs)

    for dtype in (F16, BF16, F32):
        product(3, 72, 9, dtype, bias=True)
        product(3, 30, 7, dtype, is_stack=False)  # rows that are not whole pieces
        product(3, 40, 70, dtype, transposed=False, bias=True)
    product(60, 40, 9, BF16, bias=True)  # more than a tile of pairs for each expert
    product(3, 8, 5, F64, x=F64)
    product(3, 0, 5, F32, bias=True)
    for number, (depth, *how) in enumerate(ENCODED):
        product(3, depth, 5, *how, is_stack=number % 2 == 0)
        product(3, 5, depth, *how, transposed=False)
    product(40, 64, 5, "Q8_0")


def _recurrent():
    for tokens, taps, dtype in [(1, 4, F32), (2, 4, F32), (9, 3, BF16), (3, 1, F32), (4, 2, F64)]:
        given = draw(2, tokens, 37, dtype=dtype), draw(37, taps, dtype=BF16)
        add("causal_conv", *given)
        add("cached_causal_conv", *given, draw(2, taps - 1, 37, dtype=F64 if dtype == F64 else F32))
    for tokens, key_size, dtype, tiled in [
        (1, 256, F32, False),
        (5, 40, F32, True),
        (3, 4, F64, False),
    ]:
        given = [draw(2, tokens, n, dtype=dtype) for n in (2 * key_size, 2 * key_size, 12, 4, 4)]
        given += [-abs(draw(4, dtype=dtype)), draw(4, dtype=BF16)]
        add("delta_rule", *given, key_heads=2, tiled=tiled)
        state = draw(2, 4, key_size, 3, dtype=dtype)
        add("cached_delta_rule", *given, state, key_heads=2, tiled=tiled)


def _layers():
    for dtype, width in [(F32, 20), (F32, 300), (BF16, 300), (F64, 140), (F32, 4200)]:
        wide = F64 if dtype == F64 else F32
        x, upstream = draw(1, 2, width, dtype=dtype, scale=3), draw(1, 2, width, dtype=wide)
        weight, labels = draw(width, dtype=BF16), np.array([[width - 1, 3]], np.int32)
        for given, centered in [((x, weight), False), ((x, weight, weight[::-1]), True)]:
            add("normalize", *given, centered=centered, epsilon=1e-3)
            add("normalize_backward", *given, upstream, of=(0,), centered=centered, epsilon=1e-3)
        for name in ("softmax", "log_softmax"):
            add(name, x, axis=-1)
        for name in ("token_losses", "sparse_softmax_cross_entropy"):
            add(name, x, labels)
        add("token_losses_backward", x, labels, upstream[..., 0], of=(0,))
        add("sparse_softmax_cross_entropy_backward", x, labels, x[..., 0])
        add("embedding", x[0], [[1, 1, 0]])
        add("embedding", x[0], np.array([[1, 0]], np.uint8), upstream)
        for attrs in (
            {},
            {"interleaved": True},
            {"head_size": 20},
            {"head_size": 20, "interleaved": True},
        ):
            add("rope", x, upstream[..., :10], **attrs)
            add("rope_backward", x, upstream[..., :10], upstream, of=(0,), **attrs)
        for kind in ("silu", "gelu", "gelu_tanh", "gelu_sigmoid", "relu") if width <= 300 else ():
            add("gated", x, kind=kind)
            add("gated", x, kind=kind, interleaved=True, limit=1.5)
            add("gated", x, upstream, kind=kind, limit=1.5)
            for given, of in [((x,), (0,)), ((x, x[:, ::-1]), (0, 1))]:
                add("activate", *given, kind=kind)
                add("activate_backward", *given, upstream, of=of, kind=kind)
    for name in ("softmax", "log_softmax"):
        add(name, np.array([[1e4, -np.inf], [1e4 + 1, 0], [-1e4, 1]], F32), axis=0)
    for dtype in (F32, F64):
        arrays = [draw(3, 100, dtype=dtype) for _ in range(4)]
        factors = np.array([0.99, 0.01, 3], dtype)
        add("adamw_step", *arrays[:3], abs(arrays[3]), factors, betas=(0.9, 0.999), eps=1e-3)


def _attention():
    for batch, queries, keys, heads, key_heads, size, causal, window, dtype in [
        (2, 5, 5, 4, 2, 10, True, 0, F32),
        (1, 35, 50, 2, 1, 64, True, 0, F32),
        (1, 70, 70, 1, 1, 8, True, 18, F32),
        (1, 17, 33, 1, 1, 96, False, 0, BF16),
        (1, 3, 4, 2, 1, 4, True, 2, F64),
        (1, 18, 34, 2, 1, 256, True, 0, F32),
        (1, 3, 3, 1, 1, 130, True, 0, F32),
        (1, 3, 3, 1, 1, 260, True, 0, F32),
    ]:
        attrs = {"heads": heads, "scale": size**-0.5, "causal": causal, "window": window}
        query = draw(batch, queries, heads * size, dtype=dtype)
        key, value = (draw(batch, keys, key_heads * size, dtype=dtype) for _ in range(2))
        upstream = draw(*query.shape, dtype=F64 if dtype == F64 else F32)
        for sinks in ([], [draw(heads, dtype=BF16)])[: 2 if queries < 10 else 1]:
            add("attention", query, key, value, *sinks, **attrs)
            add("attention_backward", query, key, value, *sinks, upstream, of=(0, 1, 2), **attrs)
    for starts, queries, heads, key_heads, size, window, dtype in [
        ([0, 37, 299], 1, 2, 1, 10, 0, F32),
        ([290], 1, 1, 1, 128, 0, F32),
        ([5, 100], 1, 2, 1, 256, 0, F32),
        ([30], 3, 1, 1, 200, 0, F32),
        ([3, 200], 1, 4, 2, 64, 50, F32),
        ([0, 40], 18, 2, 2, 10, 0, F32),
        ([280], 20, 2, 1, 80, 24, F32),
        ([0, 7], 2, 2, 1, 4, 5, F64),
    ]:
        attrs = {"heads": heads, "scale": size**-0.5, "causal": True, "window": window}
        cache = draw(2, len(starts), key_heads, 300, size, dtype=dtype)
        for row, start in enumerate(starts):
            cache[:, row, :, start:] = np.nan  # what is not written yet must not be read
        counts = heads, key_heads, key_heads
        new = [draw(len(starts), queries, count * size, dtype=dtype) for count in counts]
        add("cached_attention", *new, cache, starts, **attrs)
    for starts, queries, window, capacity, dtype in [
        ([0, 5, 11, 1000], 1, 12, 12, F32),
        ([0, 30], 5, 9, 12, F32),
        ([7], 40, 12, 12, F32),  # more than the ring holds
        ([3, 6], 2, 0, 12, F32),
        ([2, 29], 7, 5, 6, F64),
    ]:
        attrs = {"heads": 2, "scale": 0.3, "causal": True, "window": window}
        cache = draw(2, len(starts), 1, capacity, 8, dtype=dtype)
        new = [draw(len(starts), queries, width, dtype=dtype) for width in (16, 8, 8)]
        add("cached_attention", *new, cache, starts, draw(2), **attrs)


with np.errstate(all="ignore"):
    for _family in (_elementwise, _arranging, _reductions, _indexing, _random_numbers):
        _family()
    for _family in (_products, _experts, _recurrent, _layers, _attention):
        _family()
