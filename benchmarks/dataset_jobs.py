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
MIX = {"web": 0.5, "books": 0.25, "code": 0.25}
ROW_TOKENS = 2048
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


def write_pictures(folder: str, count: int) -> None:
    """JPEGs of about 20 kB in 20 class folders. Nothing decodes them, so one picture serves."""
    import io

    import numpy as np
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(180, 180, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(picture := io.BytesIO(), "JPEG")
    for number in range(count):
        (path := Path(folder, f"class{number % 20:02}/{number:06}.jpg")).parent.mkdir(exist_ok=True)
        path.write_bytes(picture.getvalue() + b"%06d" % number)


def write_texts(folder: str, documents: int) -> None:
    """Three sources of short documents, whose words follow Zipf's law, and a tokenizer for them."""
    import numpy as np
    from tokenizers import ByteLevelBPETokenizer

    from tests.support import shards

    dice = np.random.default_rng(0)
    words = np.array(
        ["".join(map(chr, dice.integers(97, 123, n))) for n in dice.integers(2, 9, 20_000)]
    )
    for source, share in MIX.items():
        Path(folder, source).mkdir()
        for shard in range(4):
            lengths = dice.integers(20, 400, int(documents * share) // 4)
            texts = [" ".join(words[dice.zipf(1.2, n) % len(words)]) for n in lengths]
            if source == "code":
                name, content = (
                    "parquet",
                    shards.parquet_bytes({"text": texts}, row_group_size=1000),
                )
            else:
                lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
                name, content = "jsonl.zst", shards.zstd.compress(lines.encode())
            Path(folder, source, f"{shard}.{name}").write_bytes(content)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=16_000, show_progress=False)
    tokenizer.save(f"{folder}/tokenizer.json")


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
    "obstore": ["obstore", "asyncio"],
    "s3torchconnector": ["s3torchconnector", "torch.utils.data"],
    "datasets": ["datasets", "torch.utils.data"],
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


def millpond_pictures(cache: str, workers: int, **_: Any) -> int:
    """`workers` is its `concurrency`, as it is obstore's. 0 leaves the default."""
    from millpond.tensor_io import open_dataset

    settings: dict[str, Any] = {"concurrency": workers} if workers else {}
    data = open_dataset("s3://bucket/pictures", labels="folders", cache_dir=cache, **settings)
    return sum(len(batch["data"]) for batch in data.loader(BATCH_SIZE))


def obstore_pictures(endpoint: str, workers: int, **_: Any) -> int:
    """A listing and a bare download, with no order, batches or cache."""
    import asyncio

    import obstore
    from obstore.store import S3Store

    store = S3Store("bucket", endpoint=endpoint, client_options={"allow_http": True})
    keys = [entry["path"] for entry in obstore.list(store, "pictures").collect()]
    waiting = iter(keys)

    async def fetch() -> None:
        for key in waiting:
            await (await obstore.get_async(store, key)).bytes_async()

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch() for _ in range(workers)))

    asyncio.run(fetch_all())
    return len(keys)


def s3torchconnector_pictures(endpoint: str, workers: int, **_: Any) -> int:
    from s3torchconnector import S3ClientConfig, S3MapDataset
    from torch.utils.data import DataLoader

    data = S3MapDataset.from_prefix(
        "s3://bucket/pictures",
        region="us-east-1",
        endpoint=endpoint,
        transform=lambda reader: reader.read(),
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    return sum(map(len, DataLoader(data, BATCH_SIZE, shuffle=True, num_workers=workers)))


def millpond_tokens(tokenizer: str, cache: str, workers: int, **_: Any) -> int:
    from tokenizers import Tokenizer

    from millpond.tensor_io import mix, open_dataset

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers use the cores
    encode = Tokenizer.from_file(tokenizer).encode_batch_fast
    sources = [open_dataset(f"s3://bucket/texts/{name}", cache_dir=cache) for name in MIX]
    texts = mix(sources, weights=MIX.values())
    rows = texts.map(lambda it: {"ids": encode([it["text"]])[0].ids}).pack("ids", length=ROW_TOKENS)
    return sum(batch["ids"].size for batch in rows.loader(8, workers=workers))


def datasets_tokens(tokenizer: str, endpoint: str, workers: int, **_: Any) -> int:
    """Tokenized and packed a thousand documents at a time, which drops each batch's remainder."""
    import datasets
    import numpy as np
    from tokenizers import Tokenizer
    from torch.utils.data import DataLoader

    encode = Tokenizer.from_file(tokenizer).encode_batch_fast

    def tokenize_and_pack(batch: dict[str, list]) -> dict[str, Any]:
        ids = np.concatenate([each.ids for each in encode(batch["text"])])
        return {"ids": list(ids[: len(ids) // ROW_TOKENS * ROW_TOKENS].reshape(-1, ROW_TOKENS))}

    sources = []
    for name in MIX:
        kind, suffix = ("parquet", "parquet") if name == "code" else ("json", "jsonl.zst")
        files = [f"{endpoint}/bucket/texts/{name}/{shard}.{suffix}" for shard in range(4)]
        sources.append(datasets.load_dataset(kind, data_files=files, split="train", streaming=True))
    texts = datasets.interleave_datasets(sources, list(MIX.values()), seed=0).shuffle(seed=0)
    rows = texts.map(tokenize_and_pack, batched=True, remove_columns=["text"])
    batches = DataLoader(rows, 8, num_workers=workers)  # pyright: ignore[reportArgumentType]
    return sum(batch["ids"].numel() for batch in batches)


def rate_of(reader: str, work: str, **options: Any) -> float:
    """Pictures or tokens a second from an empty cache, once the reader is imported."""
    for module in IMPORTS[reader] + ["tokenizers", "pyarrow.parquet"] * (work == "tokens"):
        __import__(module)
    shutil.rmtree(options["cache"], ignore_errors=True)
    started = time.perf_counter()
    count = globals()[f"{reader}_{work}"](**options)
    return count / (time.perf_counter() - started)


def traffic(
    endpoint: str, cache: str, disk_bytes: int, way: str = "loader", epoch_aware: bool = True
) -> list[int]:
    """The bytes that the store sends in each of three epochs."""
    from millpond.tensor_io import open_dataset

    origin, sent = LoopbackStore(endpoint, Path("bucket")), []
    settings = {"cache_dir": cache, "disk_bytes": disk_bytes, "memory_bytes": 0}
    url, index = origin.s3("100kb-webdataset"), f"{cache}/shared.index"
    if way != "loader":
        from torch.utils.data import DataLoader

    if way == "batch_sampler":
        open_dataset(url, cache_dir=f"{cache}/indexer").save_index(index)
        data = open_dataset(url, index=index, **settings)
        batches = DataLoader(data, batch_sampler=data.batch_sampler(), num_workers=2)
    elif way == "to_torch":
        data = open_dataset(url, **settings).to_torch()
        batches = DataLoader(data, batch_size=None, num_workers=2)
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


def epoch_memory(urls: list[str], cache: str) -> int:
    """The peak above the imports, over one epoch of these shards."""
    from millpond.tensor_io import open_dataset

    for module in IMPORTS["millpond"]:
        __import__(module)
    before = peak_memory()
    for _ in open_dataset(urls, cache_dir=cache).loader(shuffle_bytes="32MiB"):
        pass
    return peak_memory() - before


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
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))), flush=True)
    if "obstore" in sys.modules:  # its threads sometimes abort the process as Python exits
        os._exit(0)
