import gzip
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import DamagedRecordError, FormatError, open_dataset
from tests.support.shards import (
    flat,
    number,
    numbers,
    padding,
    parquet_bytes,
    shard_bytes,
    tar_bytes,
    write_shards,
)


def flipped(content, offset):
    return content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :]


TAR, TFRECORD, JSONL = (shard_bytes(format, range(6), 8) for format in ("tar", "tfrecord", "jsonl"))
RECORD, LINE = len(TFRECORD) // 6, len(JSONL) // 6
PARQUET = parquet_bytes({"id": range(6)}, row_group_size=1, write_page_checksum=True)

# The file, the offset of its damage, and the samples that are left.
CASES = {
    "first-header.tar": (flipped(TAR, 4096 + 130), 4096, [0, 1, 3, 4, 5]),
    "second-header.tar": (flipped(TAR, 5120 + 130), 5120, [0, 1, 3, 4, 5]),
    "very-first-header.tar": (flipped(TAR, 130), 0, [1, 2, 3, 4, 5]),
    "very-last-header.tar": (flipped(TAR, 11264 + 130), 11264, [0, 1, 2, 3, 4]),
    "cut.tar": (TAR[:11800], 10240, [0, 1, 2, 3, 4]),
    "cut-between-members.tar": (TAR[:11264], 10240, [0, 1, 2, 3, 4]),
    "data.tfrecord": (flipped(TFRECORD, 2 * RECORD + 20), 2 * RECORD, [0, 1, 3, 4, 5]),
    "length.tfrecord": (flipped(TFRECORD, 2 * RECORD + 1), 2 * RECORD, [0, 1, 3, 4, 5]),
    "cut.tfrecord": (TFRECORD[:-3], 5 * RECORD, [0, 1, 2, 3, 4]),
    "cut.tfrecord.gz": (gzip.compress(TFRECORD, 0)[:-12], 5 * RECORD, [0, 1, 2, 3, 4]),
    "brace.jsonl": (flipped(JSONL, 2 * LINE), 2 * LINE, [0, 1, 3, 4, 5]),
    "cut.jsonl": (JSONL[:-4], 5 * LINE, [0, 1, 2, 3, 4]),
    "page.parquet": (flipped(PARQUET, 30), 4, [1, 2, 3, 4, 5]),
}


@pytest.mark.parametrize("name", CASES)
def test_damage_is_an_error_with_the_shard_and_offset(tmp_path, name):
    content, offset, left = CASES[name]
    (tmp_path / name).write_bytes(content)
    data = open_dataset(tmp_path / name)
    with pytest.raises(DamagedRecordError, match=rf"{name}.* offset {offset}\b"):
        list(data.loader(2))
    [lost] = set(range(6)) - set(left)
    with pytest.raises(DamagedRecordError, match=rf"{name}.* offset {offset}\b"):
        data[lost]
    assert [number(data[index]) for index in left] == left


@pytest.mark.parametrize("name", CASES)
def test_damage_is_skipped_counted_and_logged_on_request(origin, caplog, name):
    content, offset, left = CASES[name]
    origin.put(name, content)
    for _ in ("cold", "indexed"):
        data = open_dataset(origin.http(name), on_damage="skip")
        assert sorted(flat(data.loader(2, collate=numbers))) == left
        assert data.skipped == 1
    assert f"{name} has a damaged record at offset {offset}" in caplog.text


def test_a_damaged_extended_header_costs_only_its_sample(tmp_path):
    members = [(tarfile.TarInfo(f"{n}.id"), b"%d" % n) for n in range(3)]
    for info, _ in members:
        info.mtime = 1.5
    (tmp_path / "a.tar").write_bytes(flipped(tar_bytes(members, tarfile.PAX_FORMAT), 2048 + 130))
    data = open_dataset(tmp_path, on_damage="skip")
    assert (numbers(data), data.skipped) == ([0, 2], 1)


def test_zeros_in_the_middle_of_a_tar_do_not_pass_for_its_end(tmp_path):
    (tmp_path / "a.tar").write_bytes(TAR[:4096] + bytes(2048) + TAR[6144:])
    with pytest.raises(DamagedRecordError, match=r"offset 4096.*zeros"):
        list(open_dataset(tmp_path))


@pytest.mark.parametrize("suffix", ["tar", "tfrecord", "jsonl", "tar.gz", "parquet", "npy"])
def test_an_error_page_is_not_an_empty_shard(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_text("<html>Access denied</html>")
    with pytest.raises(FormatError, match=f"a.{suffix}"):
        list(open_dataset(tmp_path))


@settings(max_examples=150)
@given(st.sampled_from(["tar", "tfrecord"]), st.integers(0, 10**6), st.booleans())
def test_no_damage_loses_a_sample_or_a_field_silently(new_folder, format, place, cut):
    content = {"tar": TAR, "tfrecord": TFRECORD}[format]
    place = 1 + place % (min(len(content), 13000) - 1)
    if cut and format == "tfrecord" and place % RECORD == 0:
        place -= 1  # nothing marks the end of a TFRecord file
    if not cut and format == "tar" and place // 512 % 2:
        place -= 512  # a tar has no checksum over its members' data
    path = new_folder("damaged") / f"a.{format}"
    path.write_bytes(content[:place] if cut else flipped(content, place))
    data = open_dataset(path, on_damage="skip")
    samples = list(data)
    assert all(sample["pad"] == padding(number(sample), 8) for sample in samples)
    assert len(samples) == 6 or data.skipped
    assert len(samples) + data.skipped == len(data)


@pytest.mark.parametrize("format", ["tar", "tfrecord"])
def test_reading_goes_on_after_damage_that_crosses_chunks(tmp_path, format):
    content = shard_bytes(format, range(100), 100_000)
    start, stop = 2**22 - 150_000, 2**22 + 150_000
    (tmp_path / f"a.{format}").write_bytes(content[:start] + b"?" * 300_000 + content[stop:])
    data = open_dataset(tmp_path, on_damage="skip")
    lost = set(range(100)) - set(numbers(data))
    assert data.skipped and {41, 42} <= lost <= set(range(39, 45))


def test_damage_among_very_many_short_records_is_found(tmp_path):
    content = shard_bytes("tfrecord", range(128, 3128), 8)
    size = len(content) // 3000
    (tmp_path / "a.tfrecord").write_bytes(flipped(content, 2000 * size + 9))
    data = open_dataset(tmp_path, on_damage="skip")
    assert (numbers(data), data.skipped) == ([n for n in range(128, 3128) if n != 2128], 1)


def test_ranks_keep_equal_batch_counts_while_skipping(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(CASES["brace.jsonl"][0])
    data = open_dataset(tmp_path, on_damage="skip")
    ranks = [list(data.loader(1, rank=rank, world_size=2, collate=numbers)) for rank in range(2)]
    assert [len(batches) for batches in ranks] == [3, 3]
    assert sorted(flat(flat(ranks))) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_failing_store_is_never_taken_for_damage(origin, format):
    write_shards(origin.bucket, format, [40], sample_bytes=10_000)
    data = open_dataset(origin.http(f"shard-000.{format}"), on_damage="skip", block_size="4KiB")
    if format == "parquet":
        assert len(data) == 40
    (origin.bucket / f"shard-000.{format}").unlink()
    with pytest.raises(OSError, match="shard-000"):
        list(data)
    assert data.skipped == 0
