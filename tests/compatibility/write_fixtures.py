"""Has the installed millpond write one small example of each format that it stores.

    python -m tests.compatibility.write_fixtures tests/compatibility/releases/VERSION

Run it once for each release, with that release installed. What it wrote is never written again.
releases/0.1.0 was written by commit 87027ee, and lacks the formats that came later.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import fsspec
import numpy as np

import millpond.engine as mp
from millpond.cache import CacheConfig
from millpond.engine.models import load_model
from millpond.fs import CachedFileSystem
from millpond.tensor_io import CheckpointManager, open_dataset, save_checkpoint
from tests.compatibility import scene
from tests.engine.encoders.tiny import save_bare_encoder
from tests.support.tiny_models import save_tiny_model


def command(*arguments, **variables):
    line = [sys.executable, "-m", "millpond.cli", *map(str, arguments)]
    return subprocess.run(
        line, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def pack(path, target):
    def anonymous(member):
        member.uname = member.gname = ""
        return member

    with tarfile.open(target, "w:gz") as archive:
        archive.add(path, path.name, filter=anonymous)


_FILL_CACHE = """
import fsspec
from millpond.cache import BlockCache
from millpond.fs import CachedFileSystem, local_path
from millpond.tensor_io import open_dataset
from tests.compatibility import scene

fs = CachedFileSystem(fsspec.filesystem("s3"))
fs.ls("bucket/files"), fs.find("bucket/files"), fs.exists("bucket/absent")
fs.cat_file("bucket/files/a.bin"), fs.cat_file("bucket/files/a.bin", 5000, 5100)
local_path("s3://bucket/files")
with fsspec.open(f"millpond::{scene.ENDPOINT}/bucket/web.bin") as file:
    file.read()
BlockCache(scene.fetch_plain, signature=lambda path: "v1", namespace="plain").read(
    "files/a.bin", 0, 10_000
)
len(open_dataset("s3://bucket/texts.jsonl"))
"""


def write_cache_and_trace(folder, scratch):
    variables = {"MILLPOND_CACHE_DIR": str(scratch / "folder")}
    variables["MILLPOND_BLOCK_SIZE"] = str(scene.BLOCK_SIZE)
    tracing = {"MILLPOND_TRACE": str(scratch / "reads.trace")}
    subprocess.run(
        [sys.executable, "-c", _FILL_CACHE], env=os.environ | variables | tracing
    ).check_returncode()
    pack(scratch / "folder", folder / "cache.tar.gz")
    pack(scratch / "reads.trace", folder / "trace.tar.gz")  # it is mostly zeros
    stats = json.loads(command("cache", "stats", "--json", **variables))
    del stats["cache_dir"]
    holdings = json.loads(command("cache", "ls", "--json", **variables))
    write_json(folder / "cache.json", {"stats": stats, "ls": holdings})
    report = command("tune", scratch / "reads.trace", "--json", "--exact", "--max-disk", "1GB")
    (folder / "trace.json").write_text(report)


def write_pin_and_shared_tier(folder, scratch):
    variables = {"MILLPOND_CACHE_DIR": str(scratch / "pinned")}
    variables["MILLPOND_SHARED_CACHE"] = str(scratch / "fleet")
    variables["MILLPOND_BLOCK_SIZE"] = str(scene.BLOCK_SIZE)
    command("cache", "limit", "70MB", **variables)
    command("pin", "s3://bucket/files", **variables)
    for name in ("pinned", "fleet"):
        pack(scratch / name, folder / f"{name}.tar.gz")


def write_config(folder, scratch):
    """The commented file that `config init` writes, with every setting then given a value."""
    command("config", "init", scratch / "millpond.toml", HOME="/home/user", XDG_CACHE_HOME="")
    written = (scratch / "millpond.toml").read_text()
    (folder / "initial.toml").write_text(written)
    (folder / "filled.toml").write_text(
        'version = 1\ncache_dir = "relative"\nblock_size = "64KiB"\nmemory_bytes = "1.5g"\n'
        'disk_bytes = "10 GB"\nmax_staleness = "1h 30m"\nconcurrency = 7\noffline = true\n'
        'stale_on_error = true\ntrace = "reads.trace"\n\n'
        '[prefix."s3://bucket/releases/"]\nmax_staleness = "inf"\nblock_size = "2 Mi"\n'
    )
    assert CacheConfig.load(folder / "filled.toml").concurrency == 7


def write_datasets(folder):
    (folder := folder / "datasets").mkdir()
    for name, arguments in scene.DATASETS.items():
        data = open_dataset(**arguments)
        data.save_index(folder / f"{name}.index")
        runs = []
        for world_size in (1, 2):
            rests = []
            for rank in range(world_size):
                loader = data.loader(
                    4, seed=5, rank=rank, world_size=world_size, collate=scene.batch_numbers
                )
                loader.set_epoch(1)
                batches = iter(loader)
                for _ in range(5):
                    next(batches)
                state = loader.state_dict()
                rests.append({"rest": list(batches), "next_epoch": list(loader)})
            runs.append({"state": state, "ranks": rests})
        write_json(folder / f"{name}.json", runs)


def write_pipelines(folder):
    runs = {}
    for name, options in scene.PIPELINES.items():
        batches = iter(loader := scene.pipeline_loader(**options))
        for _ in range(5):
            next(batches)
        runs[name] = {"state": loader.state_dict(), "rest": list(batches), "next": list(loader)}
    write_json(folder / "pipelines.json", runs)


def write_graphs(folder):
    @mp.function
    def halvings(x):
        count, _ = mp.while_loop(lambda n, v: mp.sum(v) > 1, lambda n, v: (n + 1, v / 2), (0, x))
        return mp.cond(count > 2, lambda: x * 2, lambda: -x), count

    function = halvings.trace(np.zeros(2, np.float32))
    (folder / "function.mpgraph").write_bytes(function.to_bytes())

    source = mp.Graph()
    v = source.placeholder(np.float32, ())
    negate = mp.Function.from_graph(source, "negate", [v], [-v])
    five = mp.function(lambda v, upstream: upstream * 5).trace(np.float32(0), np.float32(0))
    graph = mp.Graph()
    graph.library.add(negate, gradient=five)
    x = graph.placeholder(np.float32, [None, 2], name="x")
    product = x @ graph.constant(np.float32([[1, 2, 3], [4, 5, 6]]))
    total = mp.sum(mp.softmax(product / 10)[:, 1:] * mp.tanh(x[:, :1]))
    graph.add_op("identity", [negate(total)], name="y")
    (folder / "graph.mpgraph").write_bytes(graph.to_bytes())


def write_training(folder, scratch):
    expected = {}
    for name, options in {"adapter": [], "full": ["--full"]}.items():
        command("finetune", *scene.TRAINING, *options, "--output", folder / name, "--steps", 2)
        model = (
            load_model(folder / name)
            if options
            else load_model("s3://bucket/model", adapter=folder / name)
        )
        whole_run = command(
            "finetune", *scene.TRAINING, *options, "--output", scratch / name, "--steps", 7
        )
        expected[name] = {
            "losses": json.loads(whole_run)["losses"],
            "logits": model.logits(scene.PROMPT)[-1, :16].tolist(),
        }
    write_json(folder / "training.json", expected)


def write_embedding(folder):
    """A run that has stopped at the last record, which has no text."""
    save_bare_encoder(folder / "encoder")
    with contextlib.suppress(subprocess.CalledProcessError):
        command("embed", folder / "encoder", *scene.EMBEDDING, "--output", folder / "vectors.npy")


def write_checkpoints(folder):
    metadata = {"step": 100, "note": "text"}
    save_checkpoint(folder / "checkpoints/single.safetensors", scene.TENSORS, metadata=metadata)
    save_checkpoint(
        folder / "checkpoints/sharded", scene.TENSORS, metadata=metadata, max_shard_bytes=2000
    )
    with CheckpointManager(folder / "checkpoints/steps") as saves:
        saves.save(100, scene.NEST)


def write_filesystems(folder):
    (folder := folder / "filesystems").mkdir()
    config = CacheConfig(**scene.PICKLED_SETTINGS)
    cached = CachedFileSystem(fsspec.filesystem("s3", endpoint_url=scene.ENDPOINT), config=config)
    filesystems = {
        "cached": cached,
        "chained": fsspec.url_to_fs("millpond::s3://bucket", millpond={"config": config})[0],
        "scheme": fsspec.filesystem("millpond+s3", config=config, endpoint_url=scene.ENDPOINT),
        "http": fsspec.filesystem("millpond+http", config=config),
    }
    for name, fs in filesystems.items():
        (folder / f"{name}.json").write_text(fs.to_json() + "\n")
    others = {"snapshot": cached.snapshot("bucket/files"), "config": config}
    for name, value in (filesystems | others).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "model").exists():
        sys.exit(f"{folder} has its fixtures; name the folder of a new release")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    save_tiny_model(folder / "model", num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ.update(MILLPOND_CACHE_DIR=f"{scratch}/cache", XDG_CONFIG_HOME=temporary)
        with scene.stable_store(scratch / "store", folder / "model"):
            write_cache_and_trace(folder, scratch)
            write_pin_and_shared_tier(folder, scratch)
            write_config(folder, scratch)
            write_datasets(folder)
            write_pipelines(folder)
            write_graphs(folder)
            write_training(folder, scratch)
            write_embedding(folder)
            write_checkpoints(folder)
            write_filesystems(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
