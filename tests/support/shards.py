"""Dataset shards for tests. Each sample holds its own number, which `numbers` reads back."""

import gzip
import io
import json
import random
import struct
import tarfile

import google_crc32c
import numpy as np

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


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def padding(number, size):
    """Bytes that do not compress, and that differ from sample to sample."""
    return random.Random(number).randbytes(size)


def shard_bytes(format, ids, sample_bytes):
    if format.endswith(".gz"):
        return gzip.compress(shard_bytes(format[:-3], ids, sample_bytes), compresslevel=0)
    pads = {n: padding(n, sample_bytes) for n in ids}
    if format == "tar":
        members = (((f"{n:07}.id", b"%d" % n), (f"{n:07}.pad", pads[n])) for n in ids)
        return tar_bytes(member for pair in members for member in pair)
    if format == "tfrecord":
        return tfrecord_bytes(example_bytes(id=[n], pad=[pads[n]]) for n in ids)
    if format == "jsonl":
        lines = (json.dumps({"id": n, "pad": pads[n][::2].hex()}) + "\n" for n in ids)
        return "".join(lines).encode()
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
