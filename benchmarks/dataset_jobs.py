"""The parts of benchmarks.datasets that each run in a process of their own."""

import itertools
import json
import os
import random
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tests.support.store import LoopbackStore

BATCH_SIZE = 32
Shape = tuple[int, int, int]  # shards, samples in each, bytes in a sample


def samples_of(shard: int, shape: Shape) -> Iterator[dict[str, Any]]:
    dice = random.Random(shard)
    for number in range(shard * shape[1], (shard + 1) * shape[1]):
        yield {"__key__": f"{number:08}", "bin": dice.randbytes(shape[2]), "cls": b"%d" % shard}


def write_webdataset(folder: str, shape: Shape) -> None:
    import webdataset

    for shard in range(shape[0]):
        with open(f"{folder}/{shard:03}.tar", "wb") as file, webdataset.TarWriter(file) as writer:
            for sample in samples_of(shard, shape):
                writer.write(sample)


def write_litdata(folder: str, shape: Shape) -> None:
    from litdata.streaming import Cache

    writer = Cache(folder, chunk_size=shape[1])
    shards = (samples_of(shard, shape) for shard in range(shape[0]))
    for number, sample in enumerate(itertools.chain.from_iterable(shards)):
        writer[number] = sample
    writer.done()
    writer.merge()


def write_ten_million(folder: str, format: str) -> None:
    import numpy as np

    from tests.support import shards

    records = shards.tfrecord_bytes(shards.example_bytes(id=[n]) for n in range(10**4))
    for shard in range(10):
        ids = np.arange(shard * 10**6, (shard + 1) * 10**6)
        tokens = np.random.default_rng(shard).integers(50_000, size=(10**6, 16), dtype=np.int32)
        if format == "npy":
            content = shards.npy_bytes(tokens)
        elif format == "parquet":
            content = shards.parquet_bytes({"id": ids, "a": tokens[:, 0], "b": tokens[:, 1] / 7})
        elif format == "jsonl":
            content = b"".join(b'{"id": %d, "text": "a short line of text"}\n' % n for n in ids)
        else:
            content = records * 100
        Path(folder, f"{shard:03}.{format}").write_bytes(content)


def millpond_batches(name: str, shape: Shape, endpoint: str, cache: str, **_: Any) -> Iterable:
    from millpond.tensor_io import open_dataset

    url = f"s3://bucket/{name}-webdataset/{{000..{shape[0] - 1:03}}}.tar"
    return (batch["bin"] for batch in open_dataset(url, cache_dir=cache).loader(BATCH_SIZE))


def webdataset_batches(
    name: str, shape: Shape, endpoint: str, cache: str, workers: int, keeps: bool
) -> Iterable:
    import webdataset
    from torch.utils.data import DataLoader

    url = f"{endpoint}/bucket/{name}-webdataset/{{000..{shape[0] - 1:03}}}.tar"
    data = webdataset.WebDataset(url, shardshuffle=100, cache_dir=cache if keeps else None)
    batches = data.shuffle(1000).to_tuple("bin", "cls").batched(BATCH_SIZE)
    return (batch[0] for batch in DataLoader(batches, batch_size=None, num_workers=workers))


def litdata_batches(name: str, endpoint: str, cache: str, workers: int, **_: Any) -> Iterable:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the loopback store has no TLS
    data = StreamingDataset(
        f"s3://bucket/{name}-litdata",
        cache_dir=cache,
        shuffle=True,
        drop_last=False,
        max_cache_size="50GB",
        storage_options={"endpoint_url": endpoint},
    )
    loader = StreamingDataLoader(data, batch_size=BATCH_SIZE, num_workers=workers)
    return (batch["bin"] for batch in loader)


IMPORTS = {
    "millpond": ["millpond.tensor_io.datasets", "s3fs"],
    "webdataset": ["webdataset", "torch.utils.data"],
    "litdata": ["litdata", "boto3"],
}


def epochs(reader: str, settings: list[dict[str, Any]], cold: bool, **place: Any) -> list[float]:
    """Samples per second with each of the settings, from opening the dataset to its last batch."""
    for module in IMPORTS[reader]:
        __import__(module)
    shards, length, size = place["shape"]

    def rate(options: dict[str, Any], *, cold: bool) -> float:
        if cold:
            shutil.rmtree(place["cache"], ignore_errors=True)
            os.makedirs(place["cache"])
        started = time.perf_counter()
        batches = globals()[f"{reader}_batches"](**options, **place)
        total = sum(len(payload) for batch in batches for payload in batch)
        seconds = time.perf_counter() - started
        assert total == shards * length * size, f"{reader} gave {total} bytes"
        return shards * length / seconds

    if not cold and not any(Path(place["cache"]).glob("*")):
        rate({"workers": 4, "keeps": True}, cold=True)
    return [rate(options, cold=cold) for options in settings]


def traffic(
    endpoint: str, cache: str, disk_bytes: int, workers: int = 0, epoch_aware: bool = True
) -> list[int]:
    """The bytes that the store sends in each of three epochs."""
    from millpond.tensor_io import open_dataset

    origin, sent = LoopbackStore(endpoint, Path("bucket")), []
    settings = {"cache_dir": cache, "disk_bytes": disk_bytes, "memory_bytes": 0}
    url, index = origin.s3("100kb-webdataset"), f"{cache}/shared.index"
    if workers:
        from torch.utils.data import DataLoader

        open_dataset(url, cache_dir=f"{cache}/indexer").save_index(index)
        data = open_dataset(url, index=index, **settings)
        batches = DataLoader(data, batch_sampler=data.batch_sampler(), num_workers=workers)
    else:
        batches = open_dataset(url, **settings).loader(epoch_aware=epoch_aware)
    for _ in range(3):
        origin.reset()
        for _ in batches:
            pass
        sent.append(origin.stats()["bytes"])
    return sent


def peak_memory() -> int:
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def read_on(url: str, cache: str, batches: int, state: Any = None) -> dict[str, Any]:
    for module in IMPORTS["millpond"] + ["pyarrow.parquet", "pyarrow.compute"] * ("parquet" in url):
        __import__(module)
    from millpond.tensor_io import open_dataset

    before, started = peak_memory(), time.perf_counter()
    loader = open_dataset(url, cache_dir=cache).loader(1000)
    if state:
        loader.load_state_dict(state)
    assert sum(1 for _ in itertools.islice(loader, batches)) == batches
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "memory": peak_memory() - before, "state": loader.state_dict()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
