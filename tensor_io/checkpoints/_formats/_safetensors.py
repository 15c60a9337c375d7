"""safetensors: a length, a JSON header, then every tensor's bytes with no gaps."""

import json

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
            raise ValueError(f"its header claims {length:,} bytes, over {MAX_HEADER_BYTES:,}")
        position = base = 8 + length
        if base > source.size:
            raise EOFError(f"its header ends at byte {base:,} of {source.size:,}")
        header = json.loads(source.read(8, base).decode())
        metadata = header.pop(METADATA_KEY, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError(f"{METADATA_KEY} holds something other than text")
        entries: dict[str, TensorEntry] = {}
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = checked_sizes(fields["data_offsets"], what=repr(name))
            if base + start != position:
                raise ValueError(f"{name!r} overlaps the tensor before it, or leaves a gap")
            code, shape = fields["dtype"], fields["shape"]
            if code in _PACKED:
                entry = Quantized(source, position, _PACKED[code], shape, name=name)
            else:
                entry = Strided(source, position, dtype_named(DTYPE_NAMES[code]), shape, name=name)
            if entry.spec.stored_bytes != stop - start:
                raise ValueError(f"{name!r} has {stop - start:,} bytes for {code} {shape}")
            entries[name], position = entry, base + stop
        if position != source.size:
            raise ValueError(f"its tensors end at byte {position:,} of {source.size:,}")
    return Contents("safetensors", entries, metadata)
