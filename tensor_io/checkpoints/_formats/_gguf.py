"""GGUF versions 2 and 3: typed keys, a table of tensors, then their aligned data."""

import struct
from typing import Any

import numpy as np

from ..._errors import FormatError
from ..._validation import DamageError, TruncationError
from .._layout import (
    MAX_HEADER_BYTES,
    ByteSource,
    Contents,
    HeaderFile,
    Quantization,
    Quantized,
    Strided,
    TensorEntry,
    dtype_named,
    parsing,
)

_PLAIN_TYPES = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_PLAIN_TYPES |= {24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_QUANTIZED_TYPES = {
    2: Quantization("Q4_0", 32, 18),
    3: Quantization("Q4_1", 32, 20),
    6: Quantization("Q5_0", 32, 22),
    7: Quantization("Q5_1", 32, 24),
    8: Quantization("Q8_0", 32, 34),
    9: Quantization("Q8_1", 32, 36),
    10: Quantization("Q2_K", 256, 84),
    11: Quantization("Q3_K", 256, 110),
    12: Quantization("Q4_K", 256, 144),
    13: Quantization("Q5_K", 256, 176),
    14: Quantization("Q6_K", 256, 210),
    15: Quantization("Q8_K", 256, 292),
    16: Quantization("IQ2_XXS", 256, 66),
    17: Quantization("IQ2_XS", 256, 74),
    18: Quantization("IQ3_XXS", 256, 98),
    19: Quantization("IQ1_S", 256, 50),
    20: Quantization("IQ4_NL", 32, 18),
    21: Quantization("IQ3_S", 256, 110),
    22: Quantization("IQ2_S", 256, 82),
    23: Quantization("IQ4_XS", 256, 136),
    29: Quantization("IQ1_M", 256, 56),
    34: Quantization("TQ1_0", 256, 54),
    35: Quantization("TQ2_0", 256, 66),
    39: Quantization("MXFP4", 32, 17),
    40: Quantization("NVFP4", 64, 36),
    41: Quantization("Q1_0", 128, 18),
    42: Quantization("Q2_0", 64, 18),
    43: Quantization("F8_E4M3", 1, 1),
}
_SCALAR_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ARRAY_DEPTH = 8
_MAX_AXES = 8


def read_contents(source: ByteSource) -> Contents:
    with parsing(source.url, "GGUF file"):
        header = _Header(source)
        _, version, tensor_count, key_count = header.unpack("<4sIQQ")
        if version not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise FormatError(
                f"{source.url} is {kind}, and millpond reads little-endian versions 2 and 3; "
                "convert it with llama.cpp"
            )
        header.require(tensor_count * 24 + key_count * 13)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := header.text()) in metadata:
                raise DamageError(f"the key {key!r} appears twice")
            metadata[key] = header.value(*header.unpack("<I"))
        table = {}
        for _ in range(tensor_count):
            name, (axes,) = header.text(), header.unpack("<I")
            if axes > _MAX_AXES or name in table:
                raise DamageError(f"{name!r} appears twice, or has more than {_MAX_AXES} axes")
            table[name] = header.unpack(f"<{axes}QIQ")
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise DamageError("general.alignment is not a power of two")
        base = position = header.position + -header.position % alignment
        entries: dict[str, TensorEntry] = {}
        for name, (*sizes, code, offset) in sorted(table.items(), key=lambda item: item[1][-1]):
            if offset % alignment or base + offset < position:
                raise DamageError(f"{name!r} is misaligned, or overlaps the tensor before it")
            entries[name] = _entry(source, base + offset, code, sizes[::-1], name)
            position = base + offset + entries[name].spec.stored_bytes
    return Contents(entries, metadata)


def _entry(source: ByteSource, start: int, code: int, shape: list[int], name: str) -> TensorEntry:
    if code in _PLAIN_TYPES:
        return Strided(source, start, dtype_named(_PLAIN_TYPES[code]), shape, name=name)
    if code in _QUANTIZED_TYPES:
        return Quantized(source, start, _QUANTIZED_TYPES[code], shape, name=name)
    raise FormatError(
        f"{source.url} stores {name!r} as GGML type {code}, which millpond does not know; "
        "download it again, or choose another quantization"
    )


class _Header:
    def __init__(self, source: ByteSource) -> None:
        self._file, self._size = HeaderFile(source, budget=MAX_HEADER_BYTES), source.size
        self.position = 0

    def require(self, count: int) -> None:
        """Fail at once if the header cannot hold `count` more bytes."""
        if (stop := self.position + count) > MAX_HEADER_BYTES:
            raise DamageError(f"its header claims {stop:,} bytes, over {MAX_HEADER_BYTES:,}")
        if stop > self._size:
            raise TruncationError(f"its header runs to byte {stop:,} of {self._size:,}")

    def take(self, count: int) -> bytes:
        self.require(count)
        self.position += count
        return self._file.read(count)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def text(self) -> str:
        # Some vocabularies hold partial UTF-8 sequences; the escape keeps their bytes.
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.text()
        if kind in _SCALAR_CODES:
            return self.unpack(f"<{_SCALAR_CODES[kind]}")[0]
        if kind != _ARRAY or depth > _MAX_ARRAY_DEPTH:
            raise DamageError(f"a value has the unknown type {kind}, or is nested too deep")
        kind, count = self.unpack("<IQ")
        if kind in _SCALAR_CODES:
            dtype = np.dtype(f"<{_SCALAR_CODES[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        self.require(count * 8)
        if kind == _STRING:
            return self._texts(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def _texts(self, count: int) -> list[str]:
        """A vocabulary has up to half a million, so those in the buffer are cut straight out."""
        texts: list[str] = []
        length_at = struct.Struct("<Q").unpack_from
        while len(texts) < count:
            data, at = self._file.peek(), 0
            last = len(data) - 8
            for _ in range(count - len(texts)):
                if at > last or (stop := at + length_at(data, at)[0]) > last:
                    break
                texts.append(data[at + 8 : stop + 8].decode("utf-8", "surrogateescape"))
                at = stop + 8
            self.take(at)
            if len(texts) < count:
                texts.append(self.text())
        return texts
