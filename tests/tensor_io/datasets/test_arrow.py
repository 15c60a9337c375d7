import io

import numpy as np
import pyarrow as pa
import pytest

from millpond.tensor_io import DamagedRecordError, FormatError, open_dataset
from tests.support.shards import arrow_bytes, numbers

COLUMNS = {
    "id": range(5),
    "label": pa.array(["a", "b", "a", None, "c"]).dictionary_encode(),
    "text": pa.array(["", "long enough not to be inline", None, "é", "x"], pa.string_view()),
    "chat": [[{"role": "user"}], [], None, [], []],
    "ids": pa.array([[1, 2], [], [3], [4], [5]], pa.list_(pa.int32())),
}


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("kind", ["stream", "file"])
def test_rows_are_pyarrows(read, kind, compression):
    samples = read("a.arrow", arrow_bytes(COLUMNS, rows=2, kind=kind, compression=compression))
    np.testing.assert_equal(samples, pa.table(COLUMNS).to_pylist())
    assert samples[0]["ids"].dtype == np.int32


@pytest.mark.parametrize("method", ["write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("rows", [5, 0])
def test_what_polars_writes_is_read(read, method, rows):
    frame, file = pytest.importorskip("polars").from_arrow(pa.table(COLUMNS))[:rows], io.BytesIO()
    getattr(frame, method)(file)
    np.testing.assert_equal(read("a.feather", file.getvalue()), frame.to_dicts())


def test_a_folder_that_datasets_saved_gives_each_split_without_its_cached_maps(tmp_path):
    import datasets

    parts = {"train": range(30), "held_out": range(30, 34)}
    saved = {name: datasets.Dataset.from_dict({"id": list(ids)}) for name, ids in parts.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path, num_shards={"train": 3})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"id": -1})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    for name, ids in parts.items():
        assert numbers(open_dataset(tmp_path, split=name)) == list(ids)


SOUND = arrow_bytes({"id": range(6), "text": ["abc"] * 6}, rows=2)


@pytest.mark.parametrize(
    ("content", "cause", "left"),
    [
        (SOUND[:-20], "ends in the middle", 4),
        (SOUND + SOUND, "joined with cat", 6),
        (SOUND[::-1].replace(b"cba", b"\xff\xff\xff", 1)[::-1], "cannot be decoded", 4),
    ],
    ids=range(3),
)
def test_damage_is_an_error_or_costs_only_what_follows(read, tmp_path, content, cause, left):
    with pytest.raises(DamagedRecordError, match=cause):
        read("a.arrow", content)
    assert numbers(open_dataset(tmp_path, on_damage="skip")) == list(range(left))


def test_dictionaries_that_change_are_refused(read):
    column = pa.chunked_array([pa.array([text]).dictionary_encode() for text in "ab"])
    with pytest.raises(FormatError, match="dictionaries change"):
        read("a.arrow", arrow_bytes({"label": column}))


@pytest.mark.parametrize("offset", [10**6, 2**62])
def test_a_footer_that_puts_a_dictionary_past_the_end_is_refused(read, offset):
    content = arrow_bytes({"label": COLUMNS["label"]}, kind="file")
    start = 8 + pa.ipc.open_file(content).schema.serialize().size
    before, found, after = content.rpartition(start.to_bytes(8, "little"))
    assert found
    with pytest.raises(FormatError, match="outside the file"):
        read("a.arrow", before + offset.to_bytes(8, "little") + after)
