"""The programs that benchmarks.tuning traces. Prints its seconds, imports aside, and its counts.

python -m benchmarks.tuning_workloads WORKLOAD
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np

MIB = 2**20
RECORD_BYTES, TABLE_ROWS = 8192, 2**19


def checkpoints() -> None:
    """A server that swaps between six models, some more popular than others."""
    from millpond.tensor_io import open_checkpoint

    for model in (0, 1, 0, 2, 3, 0, 1, 4, 0, 5, 1, 2, 0, 1):
        with open_checkpoint(f"s3://bucket/checkpoints/{model}.safetensors") as checkpoint:
            checkpoint.load()


def epochs() -> None:
    from millpond.tensor_io import open_dataset

    loader = open_dataset("s3://bucket/epochs/*.tar").loader(batch_size=16, shuffle=True)
    for _ in range(3):
        sum(1 for _ in loader)


def _popular(records: int, reads: int) -> list[int]:
    """Records whose popularity follows Zipf's law, the popular ones scattered through the file."""
    dice = random.Random(0)
    return [int(records ** dice.random() ** 2) * 1_000_003 % records for _ in range(reads)]


def skewed() -> None:
    import fsspec

    with fsspec.open("millpond::s3://bucket/skewed/small") as file:
        for record in _popular(file.size // RECORD_BYTES, 2000):
            file.seek(record * RECORD_BYTES)
            file.read(RECORD_BYTES)


def rows() -> None:
    """A few rows of an embedding table. Unlike an open file, a checkpoint fetches whole blocks."""
    from millpond.tensor_io import open_checkpoint

    with open_checkpoint("s3://bucket/skewed/table.safetensors") as checkpoint:
        for row in _popular(TABLE_ROWS, 60):
            checkpoint.slice("table")[row]


def parquet() -> None:
    """Queries that each want two of twelve columns, through pyarrow."""
    import fsspec
    import pyarrow.parquet as pq

    dice = random.Random(0)
    for _ in range(24):
        columns = dice.choice([["c0", "c5"], ["c0", "c5"], ["c1", "c9"], ["c5", "c7"]])
        with fsspec.open(f"millpond::s3://bucket/parquet/{dice.randrange(3)}.parquet") as file:
            pq.ParquetFile(file).read(columns, use_threads=False)


WORKLOADS = {
    "checkpoints": checkpoints,
    "epochs": epochs,
    "skewed": skewed,
    "skewed-sparse": rows,
    "parquet": parquet,
}


def make_inputs(bucket: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from safetensors.numpy import save_file

    from tests.support.shards import tar_bytes

    dice = np.random.default_rng(0)
    for folder in ("checkpoints", "epochs", "skewed", "parquet"):
        (bucket / folder).mkdir(parents=True, exist_ok=True)
    for model in range(6):
        tensors = {f"layer.{at}": dice.random((768, 1024), np.float32) for at in range(10)}
        save_file(tensors, bucket / "checkpoints" / f"{model}.safetensors")
    for shard in range(8):
        members = [(f"{shard}-{at:04}.bin", dice.bytes(100_000)) for at in range(320)]
        (bucket / "epochs" / f"{shard}.tar").write_bytes(tar_bytes(members))
    with open(bucket / "skewed" / "small", "wb") as file:
        file.truncate(128 * MIB)
    with open(bucket / "skewed" / "table.safetensors", "wb") as file:  # of zeros, and so a hole
        size, shape = TABLE_ROWS * RECORD_BYTES, [TABLE_ROWS, RECORD_BYTES]
        header = json.dumps({"table": {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}})
        file.write((RECORD_BYTES - 8).to_bytes(8, "little"))
        file.write(header.ljust(RECORD_BYTES - 8).encode())
        file.truncate(RECORD_BYTES + size)
    for part in range(3):
        table = pa.table({f"c{at}": dice.random(720_000) for at in range(12)})
        path = bucket / "parquet" / f"{part}.parquet"
        pq.write_table(table, path, row_group_size=120_000, use_dictionary=False)


def main(workload: str) -> None:
    import millpond.tensor_io  # noqa: F401
    from millpond.fs import CachedFileSystem

    if workload == "parquet":
        import pyarrow.parquet  # noqa: F401
    fs, started = CachedFileSystem(target_protocol="s3"), time.perf_counter()
    WORKLOADS[workload]()
    seconds, stats = time.perf_counter() - started, fs.stats()
    print(json.dumps({"seconds": seconds, "hit_rate": stats.hits / (stats.hits + stats.misses)}))


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make_inputs(Path(sys.argv[2]))
    else:
        main(sys.argv[1])
