"""Writes TensorFlow tensor bundles without TensorFlow, and with none of millpond's own code."""

import struct

import google_crc32c
import numpy as np

DTYPE_CODES = {"float32": 1, "float64": 2, "int32": 3, "int64": 9, "bool": 10, "bfloat16": 14}
STRING = 7


def masked_crc(data):
    crc = google_crc32c.value(bytes(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    return varint(number << 3) + varint(value)


def entry(code, shape):
    return field(1, code) + field(2, b"".join(field(2, field(1, size)) for size in shape))


def signed_key(number):
    """TensorFlow's ordered code, for -1 and the numbers below 8,192."""
    return bytes([0x80 + number]) if number < 64 else struct.pack(">H", 0xC000 + number)


def block(items):
    body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in items)
    return body + struct.pack("<II", 0, 1)


def table(items, per_block=3, compress=None):
    file, handles = b"", []

    def append(body):
        nonlocal file
        stored = compress(body) + b"\1" if compress else body + b"\0"
        handle = varint(len(file)) + varint(len(stored) - 1)
        file += stored + struct.pack("<I", masked_crc(stored))
        return handle

    for first in range(0, len(items), per_block):
        group = items[first : first + per_block]
        handles.append((group[-1][0], append(block(group))))
    footer = append(block([])) + append(block(handles))
    return file + footer.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)


def bundle_items(tensors, *, shards=1, row_parts=None):
    """The index's items, and each shard's bytes. `row_parts` maps a name to its row boundaries."""
    data, items = [b""] * shards, {b"": field(1, shards) + field(3, field(1, 1))}

    def store(key, code, shape, payload, crc):
        shard = len(items) % shards
        place = field(3, shard) + field(4, len(data[shard])) + field(5, len(payload))
        items[key] = entry(code, shape) + place + b"\x35" + struct.pack("<I", crc)
        data[shard] += payload

    def store_array(key, array):
        payload = array.tobytes()
        store(key, DTYPE_CODES[array.dtype.name], array.shape, payload, masked_crc(payload))

    for name, value in tensors.items():
        key = name.encode()
        if isinstance(value, bytes):
            length = struct.pack("<I", len(value))
            tail = struct.pack("<I", masked_crc(length)) + value
            store(key, STRING, (), varint(len(value)) + tail, masked_crc(length + tail))
        elif name in (row_parts or {}):
            whole = entry(DTYPE_CODES[value.dtype.name], value.shape)
            for start, stop in row_parts[name]:
                others = value.ndim - 1
                extents = [start, stop - start] + [0, -1] * others
                suffix = bytes([0, 1, 1, value.ndim]) + b"".join(map(signed_key, extents))
                store_array(b"\0" + key + suffix, value[start:stop])
                rows = field(1, field(1, start) + field(2, stop - start))
                whole += field(7, rows + field(1, b"") * others)
            items[key] = whole
        else:
            store_array(key, np.asarray(value))
    return sorted(items.items()), data


def write_bundle(prefix, tensors, **options):
    items, data = bundle_items(tensors, **options)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_name(f"{prefix.name}.index").write_bytes(table(items))
    for number, payload in enumerate(data):
        prefix.with_name(f"{prefix.name}.data-{number:05}-of-{len(data):05}").write_bytes(payload)
    return prefix


def snappy(data):
    import pyarrow

    return pyarrow.compress(data, "snappy", asbytes=True)
