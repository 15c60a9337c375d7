"""Token windows, and the formats of Megatron, llm.c and Mosaic."""

import decimal
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from millpond.tensor_io import FormatError, open_dataset
from tests.support.shards import (
    PACKERS,
    llmc_bytes,
    mds_bytes,
    megatron_bytes,
    npy_bytes,
    write_shards,
)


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


# By column: the encoding, the size, what mosaicml-streaming 0.13 encodes the value as, the value.
MDS_COLUMNS = {
    "a": ("ndarray", None, b"\x21\x08\1\2\1\0\0\0\2\0\0\0", np.int32([[1, 2]])),
    "b": ("ndarray:uint16", None, b"\4\2\5\0\6\0", np.uint16([5, 6])),
    "c": ("ndarray:int8:2,1", 2, b"\xff\1", np.int8([[-1], [1]])),
    "d": ("float32", 4, b"\0\0\0\x3f", np.float32(0.5)),
    "e": ("int", 8, b"\xfe" + b"\xff" * 7, -2),
    "f": ("json", None, b'{"k": [1]}', {"k": [1]}),
    "g": ("str", None, b"\xc3\xa9", "é"),
    "h": ("str_decimal", None, b"1.10", decimal.Decimal("1.10")),
    "i": ("jpeg", None, b"\xff\xd8", b"\xff\xd8"),
    "j": ("pkl", None, b"\x80\4K\1.", b"\x80\4K\1."),
}


@pytest.mark.parametrize("packing", ["", "zst", "gz"])
def test_mds_columns_are_decoded_but_images_and_pickles_stay_bytes(read, packing):
    columns = {name: column[:2] for name, column in MDS_COLUMNS.items()}
    content = mds_bytes(columns, [[column[2] for column in MDS_COLUMNS.values()]] * 3)
    samples = read(f"shard.00000.mds.{packing}".rstrip("."), PACKERS.get(packing, bytes)(content))
    assert repr(samples) == repr([{name: column[3] for name, column in MDS_COLUMNS.items()}] * 3)


def test_mds_samples_are_counted_from_the_headers_alone(origin):
    write_shards(origin.bucket, "mds", [60, 70], sample_bytes=100_000)
    origin.put("index.json", b'{"shards": [], "version": 2}')
    assert len(open_dataset(origin.s3(), block_size="64KiB")) == 130
    assert origin.stats()["bytes"] <= 2**17
