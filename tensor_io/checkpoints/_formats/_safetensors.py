"""safetensors: a length, a JSON header, then every tensor's bytes with no gaps."""

from ..._validation import DamageError, TruncationError, decode_text, expect, load_json, require
from .._layout import (
    MAX_HEADER_BYTES,
    ByteSource,
    Contents,
    Quantization,
    Quantized,
    Strided,
    TensorEntry,
    checked_sizes,
    dtype_named,
    parsing,
)

METADATA_KEY = "__metadata__"
DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_PACKED = {
    "F4": Quantization("F4", 2, 1),
    "F6_E2M3": Quantization("F6_E2M3", 4, 3),
    "F6_E3M2": Quantization("F6_E3M2", 4, 3),
}


def read_contents(source: ByteSource) -> Contents:
    with parsing(source.url, "safetensors file"):
        length = int.from_bytes(source.read(0, 8), "little")
        if length > MAX_HEADER_BYTES:
            raise DamageError(f"its header claims {length:,} bytes, over {MAX_HEADER_BYTES:,}")
        position = base = 8 + length
        if base > source.size:
            raise TruncationError(f"its header ends at byte {base:,} of {source.size:,}")
        header = expect(load_json(decode_text(source.read(8, base))), dict, "its header")
        metadata = expect(header.pop(METADATA_KEY, None) or {}, dict, METADATA_KEY)
        if not all(isinstance(value, str) for value in metadata.values()):
            raise DamageError(f"{METADATA_KEY} holds something other than text")
        entries: dict[str, TensorEntry] = {}
        offsets = {name: _offsets(name, fields) for name, fields in header.items()}
        for name in sorted(offsets, key=offsets.__getitem__):
            fields, (start, stop) = header[name], offsets[name]
            if base + start != position:
                raise DamageError(f"{name!r} overlaps the tensor before it, or leaves a gap")
            code, shape = require(fields, "dtype", str), require(fields, "shape")
            if code in _PACKED:
                entry = Quantized(source, position, _PACKED[code], shape, name=name)
            else:
                dtype = dtype_named(require(DTYPE_NAMES, code))
                entry = Strided(source, position, dtype, shape, name=name)
            if entry.spec.stored_bytes != stop - start:
                raise DamageError(f"{name!r} has {stop - start:,} bytes for {code} {shape}")
            entries[name], position = entry, base + stop
        if position != source.size:
            raise DamageError(f"its tensors end at byte {position:,} of {source.size:,}")
    return Contents(entries, metadata)


def _offsets(name: str, fields: object) -> tuple[int, ...]:
    what = repr(name)
    offsets = checked_sizes(require(expect(fields, dict, what), "data_offsets"), what=what)
    if len(offsets) != 2:
        raise DamageError(f"{what} has {len(offsets)} offsets, not a start and a stop")
    return offsets
