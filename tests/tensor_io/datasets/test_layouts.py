"""Splits, partitions, class folders, tables, and what writers leave beside their data."""

import datetime
import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from millpond.tensor_io import open_dataset
from tests.support.shards import numbers, parquet_bytes


def write(root, names):
    """Each file holds its own place in `names`, as one row or as its bytes."""
    for number, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        rows = {".parquet": parquet_bytes({"id": [number]}), ".jsonl": b'{"id": %d}\n' % number}
        path.write_bytes(rows.get(path.suffix, b"\xff%d" % number))
    return root


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"],
        ["train/a.jsonl", "testing/train.jsonl"],
        ["c4-train.000.jsonl", "c4-test.000.jsonl"],
        ["en/train1.jsonl", "en/my_eval.jsonl"],
    ],
)
def test_splits_are_those_that_datasets_finds(tmp_path, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    root = str(write(tmp_path / "repo", names))
    expected = DataFilesDict.from_patterns(get_data_patterns(root), base_path=root)
    assert len(expected) == 2
    for split, files in expected.items():
        assert open_dataset(root, split=str(split)).shards == list(files)
    with pytest.warns(UserWarning, match='splits test, train.*split="train"'):
        assert len(open_dataset(root)) == 2
    with pytest.raises(ValueError, match="its splits are test, train"):
        open_dataset(root, split="validation")


def test_splits_may_have_names_of_their_own(tmp_path):
    write(tmp_path, [f"data/train_{name}-00000-of-00001.parquet" for name in ("sft", "gen")])
    assert numbers(open_dataset(tmp_path, split="train_gen")) == [1]
    with pytest.raises(ValueError, match="train_gen, train_sft"):
        open_dataset(tmp_path, split="train")


def test_data_with_no_splits_is_all_for_training_unless_its_folder_says_otherwise(tmp_path):
    write(tmp_path, ["all/latest.jsonl", "test/a.jsonl"])
    assert numbers(open_dataset(tmp_path / "all", split="train")) == [0]
    for folder, split in (("all", "test"), ("test", "train")):
        with pytest.raises(ValueError, match="leave split out"):
            open_dataset(tmp_path / folder, split=split)


CARD = """---
configs:
- config_name: small
  data_files: other/*
- config_name: main
  default: %s
  data_files:
  - split: train
    path: ["a/*", "b/**"]
  - split: holdout
    path: c/train.jsonl
---
"""


def test_a_readme_says_where_the_splits_are(origin):
    write(origin.bucket, ["a/x.jsonl", "b/deep/y.jsonl", "c/train.jsonl", "other/z.jsonl"])
    origin.put("README.md", (CARD % "true").encode())
    assert numbers(open_dataset(origin.s3(), split="train")) == [0, 1]
    assert numbers(open_dataset(origin.s3(), split="holdout")) == [2]
    with pytest.warns(UserWarning, match="holdout, train"):
        open_dataset(origin.s3())
    origin.put("README.md", (CARD % "false").encode())
    with pytest.raises(ValueError, match="no default: small, main"):
        open_dataset(origin.bucket, split="train")


def test_files_that_a_readme_leaves_out_are_a_warning(tmp_path):
    write(tmp_path, ["new/a.jsonl", "old/a.jsonl"])
    (tmp_path / "README.md").write_text("---\nconfigs:\n- data_files: new/*\n---\n")
    with pytest.warns(UserWarning, match=r'old/a\.jsonl.*split="train"'):
        open_dataset(tmp_path)
    assert numbers(open_dataset(tmp_path, split="train")) == [0]


def test_partition_columns_are_pyarrows(tmp_path):
    table = {"x": [1.5, 2.5, 3.5], "year": [2024, -1, 2024], "city": ["a/b c", "007", "7"]}
    pq.write_to_dataset(pa.table(table), tmp_path, partition_cols=["year", "city"])
    expected = pq.read_table(tmp_path).to_pylist()
    for url in (tmp_path, tmp_path / "**/*.parquet", sorted(tmp_path.rglob("*.parquet"))):
        data = open_dataset(url)
        assert list(data) == [data[n] for n in range(3)] == expected
    for columns in (["x", "year"], ["city"], ["x"]):
        found = list(open_dataset(tmp_path, columns=columns))
        assert found == [{name: row[name] for name in columns} for row in expected]


def test_a_null_partition_is_none_in_any_format(tmp_path):
    write(tmp_path, ["_day=1/a.jsonl", "_day=__HIVE_DEFAULT_PARTITION__/a.jsonl"])
    assert [sample["_day"] for sample in open_dataset(tmp_path)] == [1, None]


def test_labels_come_from_class_folders_and_agree_between_splits(tmp_path):
    write(tmp_path, ["train/dog/1.jpg", "train/cat/young/2.jpg", "val/dog/3.jpg", "README.md"])
    train, held = (open_dataset(tmp_path, labels="folders", split=it) for it in ("train", "val"))
    assert train.classes == held.classes == ["cat", "dog"]
    assert [(it["data"], it["label"]) for it in train] == [(b"\xff1", 0), (b"\xff0", 1)]
    assert next(iter(held.loader()))["label"].tolist() == [1]
    assert open_dataset(tmp_path / "val", labels="folders").classes == ["dog"]
    assert open_dataset(tmp_path / "val").classes is None
    with pytest.raises(ValueError, match="a folder for each class"):
        open_dataset(tmp_path / "val/dog", labels="folders")


def test_a_class_may_be_named_train(tmp_path):
    write(tmp_path, ["train/1.txt", "bus/2.txt", "car/test_3.txt"])
    with warnings.catch_warnings(action="error"):
        assert open_dataset(tmp_path, labels="folders").classes == ["bus", "car", "train"]


@pytest.mark.parametrize("pattern", ["", "/**"])
def test_what_writers_leave_beside_their_data_is_left_out(origin, pattern):
    litter = ["_SUCCESS", "_metadata", "_committed_1", ".a.parquet.crc", "_tmp/a.parquet"]
    litter += ["_temporary/0/a.parquet", "sub_$folder$", "b.parquet._COPYING_", "desktop.ini"]
    write(origin.bucket / "table", ["a.parquet", *litter])
    assert numbers(open_dataset(origin.s3("table") + pattern)) == [0]


@pytest.mark.parametrize("format", [None, "json", "jsonl"])
def test_json_lines_named_json_leave_out_the_readme(tmp_path, format):
    (tmp_path / "README.md").write_text("About these")
    (tmp_path / "part-00000.json").write_text('{"id": 0}\n{"id": 1}\n')
    assert numbers(open_dataset(tmp_path, format=format)) == [0, 1]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_path_that_exists_as_typed_is_not_a_pattern(origin, is_remote):
    write(origin.bucket, ["a1.jsonl", "a[1].jsonl", "[v2] x/b.jsonl", "{c,d}.jsonl", "c.jsonl"])
    root = origin.s3() if is_remote else f"{origin.bucket}/"
    names = {"a[1].jsonl": 1, "a[12].jsonl": 0, "[v2] x": 2, "[v2] x/*.jsonl": 2, "{c,d}.jsonl": 3}
    assert {name: numbers(open_dataset(root + name)) for name in names} == {
        name: [number] for name, number in names.items()
    }


def test_a_delta_table_gives_the_rows_that_deltalake_gives(tmp_path):
    deltalake = pytest.importorskip("deltalake")

    def append(ids):
        rows = pa.table({"id": ids, "part": [n % 2 for n in ids], "tag": ["1 %", None]})
        rows = rows.append_column("day", pa.array([datetime.date(2024, 1, 31)] * 2))
        columns = ["part", "day", "tag"]
        deltalake.write_deltalake(tmp_path, rows, mode="append", partition_by=columns)

    def check():
        expected = deltalake.DeltaTable(tmp_path).to_pyarrow_table().sort_by("id").to_pylist()
        for url in (tmp_path, tmp_path / "**/*.parquet"):
            assert sorted(open_dataset(url), key=lambda row: row["id"]) == expected
        even = [row for row in expected if row["part"] == 0]
        for url in (tmp_path / "part=0", tmp_path / "part=0/day=2024-01-31/*/*.parquet"):
            assert sorted(open_dataset(url), key=lambda row: row["id"]) == even
        return len(expected)

    append([0, 1])
    append([2, 4])
    deltalake.DeltaTable(tmp_path).delete("id = 2")
    assert check() == 3
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    append([5, 6])
    deltalake.DeltaTable(tmp_path).delete("id = 1")
    assert check() == 4


@pytest.mark.parametrize(
    ("name", "action", "cause"),
    [
        (
            f"_delta_log/{0:020}.json",
            {"add": {"path": "a.parquet", "deletionVector": {"a": 1}}},
            "deletion",
        ),
        (f"_delta_log/{0:020}.json", {"protocol": {"readerFeatures": ["new"]}}, "uses new"),
        (f"_delta_log/{0:020}.json", {"add": {"path": 1}}, "damaged"),
        (f"_delta_log/{3:020}.json", {}, "gaps"),
        (f"inner/_delta_log/{0:020}.json", {}, "own folder"),
        ("metadata/v1.metadata.json", {}, "Iceberg"),
        (".hoodie/hoodie.properties", {}, "Hudi"),
    ],
    ids=range(7),
)
def test_a_table_whose_live_rows_cannot_be_told_is_refused(tmp_path, name, action, cause):
    write(tmp_path, ["a.parquet", name])
    (tmp_path / name).write_text(json.dumps(action))
    with pytest.raises(ValueError, match=cause):
        open_dataset(tmp_path)
