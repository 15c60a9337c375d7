"""The programs that benchmarks.tuning traces. Prints its seconds, imports aside, and its counts.

python -m benchmarks.tuning_workloads WORKLOAD
"""

import json
import random
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

MIB = 2**20
RECORD_BYTES = 8192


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


def skewed(key: str, reads: int) -> None:
    """Records whose popularity follows Zipf's law, the popular ones scattered through the file."""
    import fsspec

    with fsspec.open(f"millpond::s3://bucket/{key}") as file:
        records, dice = file.size // RECORD_BYTES, random.Random(0)
        for _ in range(reads):
            rank = int(records ** dice.random() ** 2)
            file.seek(rank * 1_000_003 % records * RECORD_BYTES)
            file.read(RECORD_BYTES)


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
    "skewed": partial(skewed, "skewed/small", 2000),
    "skewed-sparse": partial(skewed, "skewed/large", 60),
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
    for name, size in (("small", 128 * MIB), ("large", 4096 * MIB)):
        with open(bucket / "skewed" / name, "wb") as file:
            file.truncate(size)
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
