import gzip
import io
import json
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import DamagedRecordError, FormatError, open_dataset
from tests.support.shards import (
    FORMATS,
    MORE_FORMATS,
    PACKERS,
    example_bytes,
    field,
    flat,
    npy_bytes,
    number,
    numbers,
    padding,
    parquet_bytes,
    shard_bytes,
    tar_bytes,
    tfrecord_bytes,
    write_shards,
    zstd,
)


@pytest.mark.parametrize("format", [*FORMATS, *MORE_FORMATS])
def test_shards_of_several_chunks_give_every_sample_in_every_way(tmp_path, format):
    write_shards(tmp_path, format, [95, 0, 1, 50], sample_bytes=100_001)
    data = open_dataset(tmp_path)
    assert sorted(flat(data.loader(collate=numbers))) == list(range(146))
    streamed = list(open_dataset(tmp_path))
    assert numbers(streamed) == list(range(146))
    copy = pickle.loads(pickle.dumps(data))
    for index in np.random.default_rng(0).permutation(146):
        np.testing.assert_equal(copy[index], streamed[index])
    if format.startswith(("tar", "tfrecord", "parquet")):
        assert all(sample["pad"] == padding(number(sample), 100_001) for sample in streamed)


@pytest.mark.parametrize("format", ["tar", "tfrecord.gz", "jsonl", "parquet", "npy"])
def test_a_sample_may_be_larger_than_several_chunks(tmp_path, format):
    write_shards(tmp_path, format, [2], sample_bytes=9_000_000)
    assert numbers(open_dataset(tmp_path)) == [0, 1]
    for rank in range(2):
        loader = open_dataset(tmp_path).loader(1, rank=rank, world_size=2, collate=numbers)
        assert len(flat(loader)) == 1
    assert number(open_dataset(tmp_path)[1]) == 1


def test_indexes_work_as_in_a_list(tmp_path):
    write_shards(tmp_path, "jsonl", [3, 4])
    data = open_dataset(tmp_path)
    assert numbers([data[-1], data[np.int8(3)], data[-7]]) == [6, 3, 0]
    for index in (7, -8, 2**70):
        with pytest.raises(IndexError, match="has 7"):
            data[index]
    with pytest.raises(TypeError):
        data[1.0]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_samples_are_those_of_the_webdataset_library(read, format):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    folder = tarfile.TarInfo("v1.0/train")
    folder.type = tarfile.DIRTYPE
    long = "v1.0/" + "long-folder/" * 11 + "é"
    content = tar_bytes(
        [
            (folder, b""),
            ("README", b"no dot, so not a field"),
            ("v1.0/train/a.JPEG", b"\xff" * 512),
            ("v1.0/train/a.seg.png", b""),
            (f"{long}.txt", b"far"),
            (f"{long}.cls", b"3"),
            ("b.tar", tar_bytes([("inner.txt", b"not a sample")])),
        ],
        format,
    )
    expected = list(group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(content)}])))
    for sample in expected:
        del sample["__url__"]
    assert len(expected) == 3
    assert read("a.tar", content) == expected


def test_files_that_macos_adds_to_a_tar_do_not_split_samples(read):
    members = [("d/._a.txt", b"?"), ("d/a.txt", b"x"), ("d/._a.cls", b"?"), ("d/a.cls", b"1")]
    assert read("a.tar", tar_bytes(members)) == [{"__key__": "d/a", "txt": b"x", "cls": b"1"}]


def link(name, target, kind=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info, b""


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_links_give_the_bytes_that_tarfile_gives(read, pack):
    members = [
        ("d/a.txt", b"first"),
        ("d/far.bin", bytes(5_000_000)),
        link("d/b.txt", "d/a.txt"),
        link("e/c.cls", "../d/b.txt", tarfile.SYMTYPE),
        ("e/c.txt", b"own"),
    ]
    samples = read("a.tar", pack(content := tar_bytes(members)))
    found = {
        f"{it['__key__']}.{name}": it[name] for it in samples for name in it.keys() - {"__key__"}
    }
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert found == {name: archive.extractfile(name).read() for name in archive.getnames()}


def test_broken_links_and_repeated_members_are_errors_not_omissions(read):
    for target in ("absent.txt", "b.txt"):
        with pytest.raises(DamagedRecordError, match=r"offset 1024.*b\.txt.*link"):
            read("link.tar", tar_bytes([("a.txt", b"x"), link("b.txt", target)]))
    with pytest.raises(DamagedRecordError, match="twice"):
        read("twice.tar", tar_bytes([("a.txt", b"x"), ("a.txt", b"y")]))


def test_webdatasets_reserved_names_are_not_samples(read):
    members = [("__meta__/a.json", b"{}"), ("__a.b__", b""), ("__init__.py", b"x")]
    assert read("a.tar", tar_bytes(members)) == [{"__key__": "__init__", "py": b"x"}]


@pytest.mark.parametrize("layout", ["gnu", "0.0", "0.1", "1.0"])
def test_sparse_members_have_their_holes_filled(read, tmp_path, layout):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("GNU tar is not installed")
    with open(tmp_path / "a.bin", "wb") as file:
        for island in range(30):  # more than one header holds
            file.seek(island * 2**16)
            file.write(b"%d" % island)
    (tmp_path / "a.txt").write_bytes(b"after")
    options = (
        ["--format=gnu"] if layout == "gnu" else ["--format=pax", f"--sparse-version={layout}"]
    )
    content = subprocess.check_output(["tar", "-cS", *options, "a.bin", "a.txt"], cwd=tmp_path)
    expected = {"__key__": "a", "bin": (tmp_path / "a.bin").read_bytes(), "txt": b"after"}
    assert read("a.tar", content) == [expected]


def test_tfrecord_lists_are_arrays_and_bytes(read):
    example = example_bytes(ints=[-1, 2**62], floats=[0.5], one=[b"a"], two=[b"a", b""], none=[])
    [sample] = read("a.tfrecord", tfrecord_bytes([example]))
    np.testing.assert_array_equal(sample["ints"], np.array([-1, 2**62]), strict=True)
    np.testing.assert_array_equal(sample["floats"], np.float32([0.5]), strict=True)
    assert (sample["one"], sample["two"], sample["none"].shape) == (b"a", [b"a", b""], (0,))


@pytest.mark.parametrize(
    ("payload", "cause"),
    [(b"\xff\xff", "not a tf.train.Example"), (field(2, field(1, b"x")), "SequenceExample")],
)
def test_other_tfrecord_payloads_are_refused(read, payload, cause):
    with pytest.raises(DamagedRecordError, match=cause):
        read("a.tfrecord", tfrecord_bytes([payload]))


def test_gzip_may_have_several_members_and_a_name_that_hides_it(read):
    halves = [gzip.compress(tfrecord_bytes([example_bytes(id=[n])])) for n in range(2)]
    content = b"".join(halves) + bytes(9)
    assert numbers(read("a.tfrecord", content, format="tfrecord.gz")) == [0, 1]
    assert numbers(read("a.tfrecord", content)) == [0, 1]


@pytest.mark.parametrize("suffix", ["zst", "bz2", "xz"])
@pytest.mark.parametrize("format", ["tar", "tfrecord", "jsonl"])
def test_any_compression_wraps_any_record_format_in_several_members(read, format, suffix):
    content, pack = shard_bytes(format, range(9), 100), PACKERS[suffix]
    packed = pack(content[:700]) + pack(b"") + pack(content[700:])
    assert numbers(read(f"a.{format}.{suffix}", packed)) == list(range(9))
    with pytest.raises(DamagedRecordError, match="cut short"):
        read(f"cut.{format}.{suffix}", packed[:-3])


def test_zstd_may_have_skippable_frames_and_a_long_window(read):
    options = {zstd.CompressionParameter.window_log: 31}
    writer = zstd.ZstdCompressor(options=options)
    content = b"\x50\x2a\x4d\x18\2\0\0\0ab" + writer.compress(b'{"id": 7}\n') + writer.flush()
    assert numbers(read("a.jsonl.zst", content)) == [7]


@pytest.mark.parametrize("name", ["20240101_000_abcde", "train-00000-of-01024", "a.json", "a.npy"])
@pytest.mark.parametrize("format", [*FORMATS, "tar.zst", "arrow"])
def test_a_format_is_told_by_its_content_whatever_the_name(tmp_path, format, name):
    for shard in range(2):
        (tmp_path / f"{shard}{name}").write_bytes(
            shard_bytes(format, range(3 * shard, 3 * shard + 3), 8)
        )
    (tmp_path / "README.md").write_text("About these")
    (tmp_path / "dataset_info.json").write_text("{}")
    assert numbers(open_dataset(tmp_path)) == list(range(6))


def test_a_remote_shard_whose_clear_name_is_wrong_is_refused_with_the_way_out(origin):
    origin.put("a.tfrecord", gzip.compress(shard_bytes("tfrecord", range(2), 8)))
    with pytest.raises(DamagedRecordError, match=r'format="tfrecord\.gz"'):
        list(open_dataset(origin.http("a.tfrecord")))
    assert numbers(open_dataset(origin.http("a.tfrecord"), format="tfrecord.gz")) == [0, 1]


def test_a_shard_among_plain_files_is_not_taken_for_one_sample_silently(tmp_path):
    (tmp_path / "picture").write_bytes(bytes(range(256)) * 100)
    (tmp_path / "rows").write_bytes(shard_bytes("parquet", range(3), 8))
    with pytest.warns(UserWarning, match="rows is read as one sample.*parquet"):
        assert len(list(open_dataset(tmp_path))) == 2


def test_records_of_a_kind_that_is_not_read_are_refused(tmp_path):
    for name in ("0.avro", "1.avro"):
        (tmp_path / name).write_bytes(b"Obj\1\4\x14avro.codec")
    with pytest.raises(ValueError, match="Avro"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, format="files")) == 2


LINES = [{"text": "é\u2028\x85", "n": 1}, {"text": "", "n": 2.5}, {"messages": [{"a": None}]}]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        "\ufeff\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n \t\r\n  "),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN[:-1],
    ],
)
def test_json_lines_read_alike_however_they_were_saved(read, text):
    assert read("a.JSONL", text.encode()) == LINES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
        ('{"a": "é"}'.encode("cp1252"), "UTF-8"),
        (CLEAN.replace("\n", "\r").encode(), "carriage return"),
        (b"[1, 2]\n", "not a JSON object"),
        (b'{\n  "a": 1\n}\n', "not one JSON object"),
        (b"[" * 10**5, "nested too deeply"),
    ],
    ids=range(7),
)
def test_text_that_is_not_json_lines_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(DamagedRecordError, match=f"a.jsonl.*offset 0.*{cause}"):
        read("a.jsonl", content)


def test_a_line_beyond_the_limit_is_refused(tmp_path):
    with open(tmp_path / "a.jsonl", "wb") as file:
        file.truncate(2**28 + 2**23)
    with pytest.raises(FormatError, match=r"a\.jsonl.*longer than 256 MiB"):
        len(open_dataset(tmp_path))


@settings(max_examples=60)
@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers())), st.data())
def test_any_json_objects_survive_any_spacing(new_folder, records, data):
    ends = st.sampled_from(["\n", "\r\n", "\n\n", " \n\r\n"])
    text = "".join(json.dumps(each, ensure_ascii=False) + data.draw(ends) for each in records)
    path = new_folder("lines") / "a.jsonl"
    path.write_bytes(text.encode())
    assert list(open_dataset(path)) == records


def test_parquet_values_are_pyarrows_and_numeric_lists_are_arrays(read):
    columns = {
        "n": [1, None, 3],
        "label": pa.array(["a", "b", "a"]).dictionary_encode(),
        "chat": [[{"role": "user"}], [], None],
        "ids": pa.array([[1, 2], [], None], pa.list_(pa.int16())),
        "gaps": [[1.0, None], [2.0], [3.0]],
        "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    }
    content = parquet_bytes(columns, row_group_size=2)
    samples = read("a.parquet", content)
    np.testing.assert_equal(samples, pq.read_table(io.BytesIO(content)).to_pylist())
    assert [samples[1][name].dtype for name in ("ids", "fixed")] == [np.int16, np.float32]
    assert read("a.parquet", content, columns=["chat", "n"])[0] == {
        "chat": [{"role": "user"}],
        "n": 1,
    }
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'lable'.*'label'"):
        read("a.parquet", content, columns=["lable"])


def test_parquet_types_that_pyarrow_cannot_take_from_are_read(read):
    views = pa.array([["a"], [], ["b" * 20]], pa.list_(pa.string_view()))
    content = parquet_bytes({"text": pa.array(["a", None, "c"], pa.string_view()), "texts": views})
    assert read("a.parquet", content) == pq.read_table(io.BytesIO(content)).to_pylist()


def test_a_row_group_larger_than_a_chunk_is_read_in_parts(tmp_path):
    columns = {"id": range(1500), "pad": [padding(n, 10_000) for n in range(1500)]}
    (tmp_path / "a.parquet").write_bytes(parquet_bytes(columns, write_batch_size=16))
    data = open_dataset(tmp_path)
    assert numbers(data) == list(range(1500))
    assert [data[n]["pad"] for n in (1499, 0, 700)] == [columns["pad"][n] for n in (1499, 0, 700)]


def test_parquet_fetches_only_the_selected_columns(origin):
    columns = {"pad": [padding(n, 10_000) for n in range(900)], "id": range(900)}
    content = origin.put("a.parquet", parquet_bytes(columns, row_group_size=300))
    data = open_dataset(origin.s3("a.parquet"), columns=["id"], block_size="64KiB")
    assert sorted(flat(data.loader(collate=numbers))) == list(range(900))
    assert origin.stats()["bytes"] < len(content) / 10


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i4").reshape(4, 3, 2),
        np.asfortranarray(np.arange(24.0).reshape(4, 3, 2)),
        np.arange(5, dtype=np.uint8),
        np.array([(1, 2.0), (3, 4.0)], "i2,f4"),
        np.zeros((0, 3)),
    ],
)
def test_npy_rows_are_numpys(read, array):
    samples = read("a.npy", npy_bytes(array))
    np.testing.assert_equal([sample["data"] for sample in samples], list(array))
    assert all(sample["data"].dtype.isnative for sample in samples)


def test_a_column_major_npy_of_several_chunks_is_read_by_rows(tmp_path):
    array = np.asfortranarray(np.arange(1_200_000).reshape(-1, 40))
    np.save(tmp_path / "a.npy", array)
    batches = open_dataset(tmp_path).loader(10_000, shuffle=False)
    np.testing.assert_array_equal(np.concatenate([batch["data"] for batch in batches]), array)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_bytes(np.float32(1)), "shape"),
        (npy_bytes(np.array([{}])), "pickle"),
        (npy_bytes(np.zeros(9))[:-1], "truncated"),
    ],
    ids=range(3),
)
def test_npy_files_without_sound_rows_are_refused(read, content, cause):
    with pytest.raises(FormatError, match=f"a.npy.*{cause}"):
        read("a.npy", content)


def test_token_files_are_cut_into_whole_windows(read):
    tokens = np.arange(23, dtype=np.uint16)
    for samples in (
        read("a.bin", tokens.tobytes(), dtype="uint16", window=5),
        read("a.npy", npy_bytes(tokens), window=5),
    ):
        found = np.array([sample["data"] for sample in samples])
        np.testing.assert_array_equal(found, tokens[:20].reshape(4, 5), strict=True)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.bin", {}, "needs dtype and window"),
        ("a.bin", {"dtype": "uint32", "window": 1}, "not a whole number of uint32"),
        ("a.bin", {"dtype": "O", "window": 1}, "number type"),
        ("a.bin", {"dtype": "uint8", "window": 0}, "window is 0"),
        ("a.npy", {"dtype": "uint8", "window": 2}, "its own dtype"),
        ("a.jsonl", {"window": 2}, "window is for"),
        ("a.tar.br", {}, "unpack it"),
        ("a.bin", {"dtype": "uint8", "window": 1, "stride": 0}, "stride is 0"),
        ("a.jsonl", {"stride": 2}, "pass window too"),
        ("a.jsonl", {"labels": "names"}, "labels is"),
        ("a.dat", {}, "pass format"),
        ("a.jsonl", {"format": "xlsx"}, "use one of"),
        ("a.jsonl", {"on_damage": "ignore"}, "on_damage"),
        ("a.jsonl", {"columns": ["b"]}, "none of the columns"),
    ],
)
def test_options_that_do_not_fit_the_file_are_refused(read, name, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, b'{"a": 100}', **options)


def test_columns_select_fields_before_the_transform_in_any_format(read):
    assert read("a.jsonl", b'{"a": 1, "b": 2}', columns="b", transform=list) == [["b"]]
