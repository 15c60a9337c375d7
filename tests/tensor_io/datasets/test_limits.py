"""No file aborts the process, and no small one costs gigabytes."""

import gzip
import json
import subprocess
import sys
import tarfile
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import DamagedRecordError, FormatError, open_dataset
from tests.support.dataset_damage import TARGETS, Target
from tests.support.shards import (
    arrow_bytes,
    npy_bytes,
    numbers,
    parquet_bytes,
    shard_bytes,
    tar_bytes,
    tfrecord_bytes,
    varint,
    with_directory,
    zstd,
)


def claiming(size):
    info = tarfile.TarInfo("huge.bin")
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


class Claimed(bytes):
    def __len__(self):
        return 2**50


@pytest.mark.parametrize(
    ("format", "header"),
    [("tar", claiming(2**50)), ("tfrecord", tfrecord_bytes([Claimed()])[:12])],
    ids=["tar", "tfrecord"],
)
def test_a_record_longer_than_its_shard_is_not_read(tmp_path, monkeypatch, format, header):
    with open(path := tmp_path / f"a.{format}", "wb") as file:
        file.write(shard_bytes(format, range(5), 8)[:10240] + header)
        file.truncate(2**32)
    blob_type = type(open_dataset(path)._catalog.shards[0].blob)
    reads, read = [], blob_type.read
    monkeypatch.setattr(blob_type, "read", lambda *it: reads.append(it[2] - it[1]) or read(*it))
    for _ in ("cold", "indexed"):
        data = open_dataset(path, on_damage="skip")
        assert (numbers(data), data.skipped) == ([0, 1, 2, 3, 4], 1)
    with pytest.raises(DamagedRecordError):
        data[5]
    assert sum(reads) < 2**24


@pytest.mark.parametrize(("samples", "size"), [(0, 2**21), (5, 2**21), (5, 2**34)])
@pytest.mark.parametrize("format", ["tar", "tfrecord"])
def test_the_zeros_of_a_failed_copy_are_not_the_end_of_a_shard(tmp_path, format, samples, size):
    with open(tmp_path / f"a.{format}", "wb") as file:
        file.write(shard_bytes(format, range(samples), 8))
        file.truncate(size)
    with pytest.raises(DamagedRecordError):
        list(open_dataset(tmp_path))


def in_new_process(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


def test_no_flipped_bit_in_a_parquet_footer_aborts_the_process(tmp_path):
    (tmp_path / "sound").write_bytes(parquet_bytes({"l": [["x"]] * 9}, store_schema=False))
    code = """
        import collections, json, pathlib, sys
        from millpond.tensor_io import open_dataset
        sound, outcomes = pathlib.Path(sys.argv[1]).read_bytes(), collections.Counter()
        for at in range(len(sound) - 8 - int.from_bytes(sound[-8:-4], "little"), len(sound)):
            for bit in (1, 32):
                path = pathlib.Path(f"{sys.argv[1]}-{at}-{bit}.parquet")
                path.write_bytes(sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :])
                try:
                    list(open_dataset(path, disk_bytes=0))
                    outcomes["read"] += 1
                except ValueError as error:
                    outcomes["refused" if path.name in str(error) else repr(error)] += 1
        print(json.dumps(outcomes))
    """
    assert in_new_process(code, tmp_path / "sound").keys() == {"read", "refused"}


def repeated(length, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * length])


def sparse(name, size):
    info = tarfile.TarInfo(name)
    info.pax_headers = {"GNU.sparse.size": str(size), "GNU.sparse.map": "0,1"}
    return info, b"x"


def understated(column, figure, **options):
    """A Parquet file whose footer gives a small number in place of one of the column's figures."""
    content = parquet_bytes({"a": column}, use_dictionary=False, compression="zstd", **options)
    chunk = pq.read_metadata(pa.BufferReader(content)).row_group(0).column(0)
    stated = varint(2 * getattr(chunk, figure))
    small = b"\x82" + b"\x80" * (len(stated) - 2) + b"\0"  # 1, at the same length
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    return content[:start] + content[start:].replace(b"\x16" + stated, b"\x16" + small)


def write_bombs(folder):
    """By name, part of the refusal, or None if a first sample can be had."""
    plain = {"store_schema": False, "compression": "zstd"}
    in_lists = pa.ListArray.from_arrays(np.arange(0, 10**5 + 1, 10), repeated(10**5, 10**5))
    nulls = pa.ListArray.from_arrays([0, 2**30], pa.nulls(2**30))
    bombs = {
        "blank.jsonl.gz": (gzip.compress(b" \n" * 2**23) * 40, "expands"),
        "zeros.tfrecord.zst": (zstd.compress(bytes(2**24)) * 2000, "expands"),
        "tiny.jsonl.zst": (zstd.compress(b"{}\n" * 2**22) * 12, "records"),
        "lists.jsonl.zst": (zstd.compress(b'{"a":[' + b"[]," * 2**24 + b"0]}\n"), "values"),
        "huge.tar.gz": (gzip.compress(claiming(2**50) + bytes(2**20)), "cut short"),
        "holes.tar": (
            tar_bytes([sparse(f"{n}.bin", 2**27) for n in range(16)], tarfile.PAX_FORMAT),
            "sparse",
        ),
        "repeats.parquet": (parquet_bytes({"s": repeated(10**5, 10**5)}, **plain), "expands"),
        "nested.parquet": (parquet_bytes({"s": in_lists}, **plain), "expands"),
        "page.parquet": (understated([bytes(2**28 + 1)], "total_uncompressed_size"), "a page of"),
        "repeats.arrow": (arrow_bytes({"s": repeated(10**6, 10**5)}, compression="zstd"), None),
        "nulls.arrow": (arrow_bytes({"n": nulls}), "expands"),
        "wide.npy": (npy_bytes(np.zeros((2, 10**6), np.uint8, "F")), None),
    }
    for name, (content, _) in bombs.items():
        (folder / name).write_bytes(content)
    (folder / "many").mkdir()
    for number in range(40):
        line = b'{"a": "%s"}\n' % (b"x" * 2**20)
        (folder / f"many/{number}.jsonl.zst").write_bytes(zstd.compress(line) * 100)
    return {name: cause for name, (_, cause) in bombs.items()} | {"many": "shuffled with it"}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_small_files_are_read_or_refused_within_a_gigabyte(tmp_path):
    expected = write_bombs(tmp_path)
    code = """
        import json, os, pathlib, re, sys
        from millpond.tensor_io import FormatError, open_dataset

        def memory(field):
            status = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(re.search(field + r":\\s*(\\d+)", status)[1])

        os.chdir(sys.argv[1])
        outcomes = {}
        for name in sys.argv[2:]:
            pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
            before, refusal = memory("VmRSS"), None
            try:
                next(iter(open_dataset(name).loader(2, collate=len)))
            except FormatError as error:
                refusal = str(error)
            outcomes[name] = refusal, memory("VmHWM") - before
        print(json.dumps(outcomes))
    """
    for name, (refusal, growth) in in_new_process(code, tmp_path, *expected).items():
        assert refusal is None if expected[name] is None else expected[name] in str(refusal), name
        assert growth < 10**9, name


def test_a_parquet_page_may_not_have_more_values_than_its_column(read):
    with pytest.raises(DamagedRecordError, match="more values than it can have"):
        read("a.parquet", understated([[0] * 10**5], "num_values"))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_parquet_page_headers_may_be_long_and_many(read, version):
    texts = [f"{n:04}" * 1000 for n in range(300)]
    options = {"data_page_version": version, "write_batch_size": 1, "data_page_size": 1}
    columns = {"a": texts, "b": [[n] * (n % 3) for n in range(300)]}
    content = parquet_bytes(columns, write_page_checksum=True, use_dictionary=["b"], **options)
    assert [sample["a"] for sample in read("a.parquet", content)] == texts


@pytest.mark.parametrize(
    "directory", [b"[" * 200_000, b"[]," * 9_000_000, b" " * 2**26], ids=range(3)
)
def test_an_index_whose_directory_expands_without_measure_is_refused(tmp_path, directory):
    (tmp_path / "a.jsonl").write_text("{}")
    open_dataset(tmp_path).save_index(index := tmp_path / "a.index")
    index.write_bytes(with_directory(index.read_bytes(), lambda _: b"[" + directory + b"[]]"))
    with pytest.raises(
        FormatError, match=r"a\.index is damaged \((its directory|maximum recursion)"
    ):
        open_dataset(tmp_path, index=index)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_overwritten_bytes_are_read_or_refused_clearly(tmp_path, name):
    target = Target(name, tmp_path)

    @settings(max_examples=30)
    @given(
        st.sampled_from(target.seeds), st.integers(0, 10**6), st.binary(max_size=4), st.booleans()
    )
    def check(seed, place, patch, cut):
        place %= len(seed)
        target.run(seed[:place] + patch + (b"" if cut else seed[place + len(patch) :]))

    check()
