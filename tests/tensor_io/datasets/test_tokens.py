"""Token windows, and the formats of Megatron, llm.c and Mosaic."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from millpond.tensor_io import FormatError, open_dataset
from tests.support.shards import (
    flat,
    llmc_bytes,
    mds_bytes,
    megatron_bytes,
    npy_bytes,
    write_shards,
)
from tests.tensor_io.datasets.samples import write as written


def stacked(samples):
    return np.array([sample["data"] for sample in samples])


@pytest.mark.parametrize(("window", "stride"), [(5, 4), (5, 1), (3, 7), (23, 2), (24, 1)])
def test_windows_start_a_stride_apart(read, window, stride):
    tokens = np.arange(23, dtype=np.uint16)
    expected = [list(tokens[at : at + window]) for at in range(0, 24 - window, stride)]
    for name, content, dtype in (
        ("a.bin", tokens.tobytes(), "u2"),
        ("a.npy", npy_bytes(tokens), None),
    ):
        assert (
            stacked(read(name, content, dtype=dtype, window=window, stride=stride)).tolist()
            == expected
        )


@pytest.mark.parametrize(
    ("window", "stride"), [(2049, 2048), (100, 1_500_000), (1_200_000, 700_001)]
)
def test_strided_windows_cross_chunks(origin, window, stride):
    tokens = np.arange(3_300_000, dtype=np.int32)
    origin.put("a.bin", tokens.tobytes())
    expected = sliding_window_view(tokens, window)[::stride]
    for settings in ({}, {"disk_bytes": 0}):
        data = open_dataset(
            origin.http("a.bin"), dtype="i4", window=window, stride=stride, **settings
        )
        np.testing.assert_array_equal(stacked(data), expected)
        shuffled = np.concatenate([batch["data"][:, -1] for batch in data.loader()])
        assert sorted(shuffled) == expected[:, -1].tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_llmc_files_give_their_tokens_and_not_their_header(read, dtype):
    tokens = np.arange(1000, 1040, dtype=dtype)
    for options in ({}, {"dtype": dtype}, {"format": "tokens"}):
        found = stacked(read("a.bin", llmc_bytes(tokens), window=8, **options))
        np.testing.assert_array_equal(found, tokens.reshape(5, 8), strict=True)
    with pytest.raises(FormatError, match="header promises"):
        read("a.bin", llmc_bytes(tokens)[:-4], window=8)
    with pytest.raises(ValueError, match=f"tokens are {dtype}"):
        read("a.bin", llmc_bytes(tokens), window=8, dtype="int8")


SEQUENCES = [[1, 2, 3], [], list(range(1_200_000)), [7], list(range(900_000))]


@pytest.fixture
def pair(origin):
    tokens, index = megatron_bytes(SEQUENCES, "int32")
    origin.put("c4/text_document.bin", tokens)
    origin.put("c4/text_document.idx", index)
    return origin.bucket / "c4/text_document"


@pytest.mark.parametrize("ending", ["", ".bin", ".idx", ".*", "/.."])
def test_a_megatron_pair_gives_its_sequences_by_any_of_its_names(pair, ending):
    data = open_dataset(pair.parent if ending == "/.." else f"{pair}{ending}")
    assert [len(sample["data"]) for sample in data] == list(map(len, SEQUENCES))


def test_megatron_sequences_are_counted_from_the_index_alone(pair, origin):
    data = pickle.loads(pickle.dumps(open_dataset(origin.s3("c4"), block_size="64KiB")))
    assert len(data) == 5
    assert origin.stats()["bytes"] < 2**17
    assert [data[n]["data"].tolist() for n in range(5)] == SEQUENCES
    assert [sample["data"].tolist() for sample in data] == SEQUENCES


def test_megatron_windows_run_across_sequences(pair):
    data = open_dataset(f"{pair}.bin", window=5, stride=4)
    assert stacked([data[0], data[1]]).tolist() == [[1, 2, 3, 0, 1], [1, 2, 3, 4, 5]]


@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_megatron_file_that_is_cut_short_is_refused(pair, suffix, window):
    (path := pair.with_suffix(suffix)).write_bytes(path.read_bytes()[:-60])
    with pytest.raises(FormatError, match="text_document"):
        len(open_dataset(pair, window=window))


@pytest.fixture(scope="module")
def own_writers(tmp_path_factory):
    """What Mosaic's and Megatron's own writers made."""
    folder = tmp_path_factory.mktemp("written")
    for name in ("mds", "megatron"):
        shutil.unpack_archive(Path(written.__file__).with_name(f"{name}.zip"), folder / name)
    return folder


@pytest.mark.parametrize("name", ["short", "long", "multimodal", "merged"])
def test_megatrons_own_files_give_their_sequences(own_writers, name):
    expected = flat(written.DOCUMENTS) * (1 + (name == "merged"))
    data = open_dataset(own_writers / "megatron" / name)
    assert [sample["data"].tolist() for sample in data] == expected
    windows = open_dataset(own_writers / "megatron" / name, window=7)
    assert stacked(windows).ravel().tolist() == flat(expected)


@pytest.mark.parametrize("packing", ["none", "zstd", "gz", "bz2"])
def test_mosaics_own_shards_are_decoded_but_images_stay_bytes(own_writers, packing):
    data = open_dataset(own_writers / "mds" / packing)
    assert len(data.shards) > 1
    for samples in (list(data), [data[n] for n in range(len(data))]):
        assert all(sample.pop("png").startswith(b"\x89PNG") for sample in samples)
        assert repr(samples) == repr([dict(sorted(written.row(n).items())) for n in range(6)])


def test_mds_pickles_stay_bytes(read):
    content = mds_bytes({"a": ("pkl", None)}, [[pickle.dumps(1)]])
    assert read("shard.00000.mds", content) == [{"a": pickle.dumps(1)}]


def test_mds_samples_are_counted_from_the_headers_alone(origin):
    write_shards(origin.bucket, "mds", [60, 70], sample_bytes=100_000)
    origin.put("index.json", b'{"shards": [], "version": 2}')
    assert len(open_dataset(origin.s3(), block_size="64KiB")) == 130
    assert origin.stats()["bytes"] <= 2**17
