"""Dataset shards for tests. Each sample holds its own number, which `numbers` reads back."""

import bz2
import gzip
import io
import json
import lzma
import random
import struct
import sys
import tarfile
import zlib

import google_crc32c
import numpy as np

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {
    "gz": lambda data: gzip.compress(data, compresslevel=0),
    "zst": lambda data: zstd.compress(data, 1),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}
MORE_FORMATS = ["tar.zst", "json", "csv", "arrow", "mds", "mds.zst"]
FORMATS = ["tar", "tar.gz", "tfrecord", "tfrecord.gz", "jsonl", "jsonl.gz", "parquet", "npy"]


def tar_bytes(members, format=tarfile.USTAR_FORMAT):
    """`members` are (name or TarInfo, bytes) pairs."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def varint(number):
    number, octets = number % 2**64, bytearray()
    while number > 127:
        octets.append(number & 127 | 128)
        number >>= 7
    return bytes([*octets, number])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example_bytes(**features):
    """A tf.train.Example, from lists of bytes, floats or ints."""
    entries = b""
    for name, values in features.items():
        if values and isinstance(values[0], bytes):
            feature = field(1, b"".join(field(1, value) for value in values))
        elif values and isinstance(values[0], float):
            feature = field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = field(3, field(1, b"".join(map(varint, values))))
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def tfrecord_bytes(payloads):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(each))) + checked(each) for each in payloads)


def parquet_bytes(columns, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def arrow_bytes(columns, *, rows=None, kind="stream", **options):
    import pyarrow as pa

    table, buffer = pa.table(columns), io.BytesIO()
    new = getattr(pa.ipc, f"new_{kind}")
    with new(buffer, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return buffer.getvalue()


def mds_bytes(columns, rows):
    """`columns` gives each name an encoding and a size, and `rows` hold encoded values."""
    encodings, sizes = zip(*columns.values(), strict=True)
    config = {"column_encodings": encodings, "column_names": list(columns), "column_sizes": sizes}
    text, samples = json.dumps(config).encode(), []
    for row in rows:
        varying = [len(value) for value, size in zip(row, sizes, strict=True) if size is None]
        samples.append(np.uint32(varying).tobytes() + b"".join(row))
    offsets = np.cumsum([4 * len(rows) + 8 + len(text), *map(len, samples)])
    return np.uint32([len(rows), *offsets]).tobytes() + text + b"".join(samples)


def megatron_bytes(sequences, dtype="uint16"):
    """The .bin and the .idx."""
    code, count = {"uint16": 8, "int32": 4}[dtype], len(sequences)
    lengths = np.int32([len(each) for each in sequences])
    offsets = (lengths.cumsum(dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    tables = (lengths, offsets, np.arange(count + 1))
    tokens = b"".join(np.array(each, dtype).tobytes() for each in sequences)
    return tokens, head + b"".join(table.tobytes() for table in tables)


def llmc_bytes(tokens):
    header = np.zeros(256, np.int32)
    header[:3] = *((20240520, 1) if tokens.itemsize == 2 else (20240801, 7)), len(tokens)
    return header.tobytes() + tokens.tobytes()


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def with_directory(index, change):
    """An index whose directory is what `change` makes of it: other entries, or raw JSON."""
    start = len(index) - 24 - int.from_bytes(index[-24:-16], "little")
    changed = change(json.loads(zlib.decompress(index[start:-24])))
    packed = zlib.compress(changed if isinstance(changed, bytes) else json.dumps(changed).encode())
    return index[:start] + packed + struct.pack("<Q", len(packed)) + index[-16:]


def padding(number, size):
    """Bytes that do not compress, and that differ from sample to sample."""
    return random.Random(number).randbytes(size)


def shard_bytes(format, ids, sample_bytes):
    inner, _, packing = format.partition(".")
    if packing:
        return PACKERS[packing](shard_bytes(inner, ids, sample_bytes))
    pads = {n: padding(n, sample_bytes) for n in ids}
    if format == "tar":
        members = (((f"{n:07}.id", b"%d" % n), (f"{n:07}.pad", pads[n])) for n in ids)
        return tar_bytes(member for pair in members for member in pair)
    if format == "tfrecord":
        return tfrecord_bytes(example_bytes(id=[n], pad=[pads[n]]) for n in ids)
    if format == "jsonl":
        lines = (json.dumps({"id": n, "pad": pads[n][::2].hex()}) + "\n" for n in ids)
        return "".join(lines).encode()
    if format == "json":
        return json.dumps([{"id": n, "pad": pads[n][::2].hex()} for n in ids], indent=1).encode()
    if format == "csv":
        return "".join(["id,pad\n", *(f'{n},"\n,{pads[n][::2].hex()}"\n' for n in ids)]).encode()
    if format == "arrow":
        columns = {"id": list(ids), "pad": list(pads.values())}
        return arrow_bytes(columns, rows=max(1, 2**20 // sample_bytes))
    if format == "mds":
        columns = {"id": ("int", 8), "pad": ("bytes", None)}
        return mds_bytes(columns, [(struct.pack("<q", n), pads[n]) for n in ids])
    if format == "parquet":
        columns = {"id": list(ids), "pad": list(pads.values())}
        return parquet_bytes(columns, row_group_size=max(1, 2**20 // sample_bytes))
    rows = np.frombuffer(b"".join(struct.pack("<q", n) + pads[n] for n in ids), np.uint8)
    return npy_bytes(rows.reshape(len(ids), 8 + sample_bytes))


def write_shards(folder, format, lengths, sample_bytes=8):
    """Shards of these lengths, numbered on from one another. Gives their total size."""
    folder.mkdir(parents=True, exist_ok=True)
    first = total = 0
    for shard, length in enumerate(lengths):
        data = shard_bytes(format, range(first, first + length), sample_bytes)
        total += (folder / f"shard-{shard:03}.{format}").write_bytes(data)
        first += length
    return total


def number(sample):
    if "data" in sample:
        return int.from_bytes(sample["data"][:8].tobytes(), "little")
    return int(np.ravel(sample["id"])[0])


def numbers(samples):
    """As `collate`, makes each batch a list of its samples' numbers."""
    return [number(sample) for sample in samples]


def flat(batches):
    return [each for batch in batches for each in batch]
