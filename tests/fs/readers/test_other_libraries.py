"""Libraries that know nothing of millpond, given only a URL or a path."""

from tempfile import mkdtemp

import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset
import pyarrow.parquet
import pytest
import zarr

from millpond.fs import local_path
from tests.support.tiny_models import save_tiny_model

TABLE = pd.DataFrame({"n": np.arange(5000), "text": [f"row {n}" for n in range(5000)]})


@pytest.fixture
def tables(origin):
    for name in ("t.csv", "t.csv.gz", "t.csv.zip"):
        TABLE.to_csv(origin.bucket / name, index=False)
    (origin.bucket / "parts").mkdir()
    TABLE[:3000].to_parquet(origin.bucket / "parts/0.parquet", index=False)
    TABLE[3000:].to_parquet(origin.bucket / "parts/1.parquet", index=False)


def twice(origin, read):
    """Both results, of which the second must cost the store nothing."""
    cold = read()
    assert origin.reset()["bytes"] > 0
    warm = read()
    assert origin.requests() == 0
    return cold, warm


@pytest.mark.parametrize("prefix", ["millpond::", "millpond+"])
def test_pandas(origin, tables, prefix):
    def read():
        named = {origin.s3("t.csv.gz"): "gzip", origin.http("t.csv.zip"): "zip"}
        frames = [  # pandas looks for a suffix only before the first "::"
            pd.read_csv(prefix + url, compression=kind if "::" in prefix else "infer")
            for url, kind in (named | {origin.s3("t.csv"): None}).items()
        ]
        return [*frames, pd.read_parquet(prefix + origin.s3("parts"))]

    cold, warm = twice(origin, read)
    assert all(frame.equals(TABLE) for frame in cold + warm)


def test_pyarrow(origin, tables):
    pytest.importorskip("pyarrow", minversion="21")  # for `fsspec+` URLs

    def read():
        fs, path = fsspec.url_to_fs(f"millpond::{origin.s3('parts')}")
        by_url = pyarrow.parquet.read_table(f"fsspec+millpond+{origin.s3('parts/0.parquet')}")
        return by_url.to_pandas(), pyarrow.dataset.dataset(path, filesystem=fs).to_table()

    for first, whole in twice(origin, read):
        assert first.equals(TABLE[:3000]) and whole.to_pandas().equals(TABLE)


@pytest.mark.parametrize("prefix", ["millpond::", "millpond+"])
def test_zarr(origin, prefix):
    values = np.arange(6400.0).reshape(80, 80)
    group = zarr.open_group(origin.bucket / "z.zarr", mode="w")
    group.create_array("plain", data=values, chunks=(40, 40))
    group.create_array("sharded", data=values, chunks=(10, 10), shards=(40, 40))

    def read():
        group = zarr.open_group(prefix + origin.s3("z.zarr"), mode="r")
        return {name: array[5:45, 7] for name, array in group.arrays()}

    for arrays in twice(origin, read):
        np.testing.assert_equal(arrays, dict.fromkeys(("plain", "sharded"), values[5:45, 7]))


@pytest.mark.parametrize("streaming", [True, False])
def test_hugging_face_datasets(origin, tables, streaming, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")

    # Its offline mode refuses every URL, so instead it is given nowhere to go but loopback.
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", origin.endpoint)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", origin.endpoint)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def read():
        sources = [("parquet", origin.s3("parts/*.parquet")), ("csv", origin.s3("t.csv.gz"))]
        options = {"split": "train", "streaming": streaming, "cache_dir": mkdtemp(dir=tmp_path)}
        return [
            [
                row["text"]
                for row in datasets.load_dataset(kind, data_files=f"millpond+{url}", **options)
            ]
            for kind, url in [*sources, ("csv", origin.http("t.csv"))]
        ]

    cold, warm = twice(origin, read)
    assert cold == warm == [list(TABLE["text"])] * 3


def test_transformers_loads_from_local_path(origin):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    saved = save_tiny_model(origin.bucket / "model", max_shard_size="100KB")

    def logits(folder):
        tokens = AutoTokenizer.from_pretrained(folder)("Why is the sky blue?", return_tensors="pt")
        return AutoModelForCausalLM.from_pretrained(folder)(tokens.input_ids).logits

    assert torch.equal(logits(local_path(origin.s3("model"))), logits(saved))
