"""What the fixtures were made from. Every release's fixtures rely on it, so only add to it."""

import io
import json
import os
import random
import shutil
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from tests.support import origin
from tests.support.store import LoopbackStore

RELEASES = Path(__file__).with_name("releases")
# An object's identity includes its endpoint, and a loopback port differs from run to run. So the
# store has a name that never resolves, and clients reach it by taking it for their proxy.
ENDPOINT = "http://store.invalid"
BLOCK_SIZE = 4096
FILES = {
    name: random.Random(name).randbytes(size)
    for name, size in {"files/a.bin": 10_000, "files/deep/b.bin": 5_000, "web.bin": 9_000}.items()
}
DATASETS = {
    "jsonl": {"url": "s3://bucket/jsonl/*.jsonl"},
    "tar": {"url": "s3://bucket/tar/*.tar"},
    "tokens": {"url": "s3://bucket/tokens/*.bin", "dtype": "uint32", "window": 50_000},
}
SHARDS, SHARD_SAMPLES = 3, 25
_SAMPLE_BYTES = 200_000  # so that a shard has more than one chunk
_MODIFIED = 1_700_000_000

TENSORS = {
    "weight": np.arange(600, dtype=np.float32).reshape(20, 30),
    "half": np.linspace(-1, 1, 500).astype(np.float16),
    "steps": np.array([3, 2**40]),
}
NEST = {
    "model": {"a.b": TENSORS["weight"], "tied": TENSORS["weight"]},
    "state": {0: (1.5, None, b"x", {2, 3}), (1, "a"): [np.float32(2), float("inf"), 1j]},
}
TRAINING = ["s3://bucket/model", "--data", "s3://bucket/texts.jsonl", "--batch-size", "2", "--json"]
TRAINING += ["--learning-rate", "0.05"]
EMBEDDING = ["--data", "s3://bucket/lines.jsonl"]
LINES = [f"the sky {'is blue ' * n}" for n in range(20)]
PIPELINES = {"plain": {}, "by_share": {"epoch_samples": 40, "world_size": 2, "rank": 1}}
PROMPT = [0, 17, 250, 99]
# No value is a default. With no disk tier, the folder is never made.
PICKLED_SETTINGS = {
    "cache_dir": Path("/nonexistent/millpond"),
    "block_size": 2048,
    "memory_bytes": 2**20,
    "disk_bytes": 0,
    "max_staleness": 90.0,
    "concurrency": 3,
    "stale_on_error": True,
    "prefix": {"s3://bucket/model/": {"max_staleness": 5.0}},
}


def sample_number(sample):
    return int(sample["data"][0] if "data" in sample else sample["id"])


def batch_numbers(samples):
    return list(map(sample_number, samples))


def pipeline_loader(**options):
    from millpond.tensor_io import mix, open_dataset

    sources = [open_dataset(**DATASETS[name]) for name in ("jsonl", "tar")]
    numbers = mix(sources, weights=[2, 1]).map(lambda it: {"ids": [sample_number(it)] * 2})
    rows = numbers.filter(lambda it: it["ids"][0] % 7).pack("ids", length=3)
    return rows.loader(
        2, seed=5, collate=lambda rows: [it["ids"].tolist() for it in rows], **options
    )


def fetch_plain(path, offset, count):
    return FILES[path][offset : offset + count]


@contextmanager
def stable_store(root, model):
    """A store whose endpoint and versions are the same on every machine."""
    bucket = Path(root, "bucket")
    shutil.copytree(model, bucket / "model")
    for name, data in _objects():
        (bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket / name).write_bytes(data)
    for path in bucket.rglob("*"):
        os.utime(path, (_MODIFIED, _MODIFIED))
    with origin.Origin(Path(root), origin.Link(), 0) as server:
        store = LoopbackStore(f"http://127.0.0.1:{server.server_address[1]}", bucket)
        variables = store.environment | {"AWS_ENDPOINT_URL": ENDPOINT}
        variables |= dict.fromkeys(["http_proxy", "HTTP_PROXY"], store.endpoint)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(origin, "etag", lambda status: f'"size-{status.st_size}"'),
        ):
            try:
                yield store
            finally:
                server.shutdown()


def _objects():
    yield from FILES.items()
    texts = (json.dumps({"text": f"The sky is blue {'and red ' * n}"}) + "\n" for n in range(9))
    yield "texts.jsonl", "".join(texts).encode()
    yield "lines.jsonl", "".join(json.dumps({"text": it}) + "\n" for it in [*LINES, None]).encode()
    for shard in range(SHARDS):
        numbers = range(shard * SHARD_SAMPLES, (shard + 1) * SHARD_SAMPLES)
        lines = (json.dumps({"id": n, "pad": "x" * _SAMPLE_BYTES}) + "\n" for n in numbers)
        yield f"jsonl/{shard}.jsonl", "".join(lines).encode()
        yield f"tar/{shard}.tar", _tar(numbers)
        yield f"tokens/{shard}.bin", np.array(numbers, "<u4").repeat(_SAMPLE_BYTES // 4).tobytes()


def _tar(numbers):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number in numbers:
            for field, data in {"id": b"%d" % number, "pad": bytes(_SAMPLE_BYTES)}.items():
                member = tarfile.TarInfo(f"{number:04}.{field}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
