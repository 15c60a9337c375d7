"""millpond embed."""

import csv
import io
import json
import os
import pty
import shutil
import subprocess
import sys
import tarfile
import time
import tracemalloc

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from millpond.engine.models import Encoder, load_encoder
from millpond.engine.models._embedding import _job, _output
from tests.engine.encoders.tiny import WIDTH, assert_close, edit, expected, save_bare_encoder
from tests.support.commands import run_command

WORDS = ["why", "is", "the", "sky", "blue", "air", "light", "sun", "red", "more"]
TEXTS = [" ".join(WORDS[int(digit)] for digit in str(number**2)) for number in range(150)]


def write_lines(path, texts=TEXTS):
    path.write_text("".join(json.dumps({"n": n, "text": it}) + "\n" for n, it in enumerate(texts)))
    return path


def read_vectors(path):
    if path.suffix == ".npy":
        return np.load(path)
    column = pyarrow.parquet.read_table(path, page_checksum_verification=True)["embedding"]
    assert column.type == pyarrow.list_(pyarrow.float32(), WIDTH)
    return np.array(column.to_pylist(), np.float32).reshape(-1, WIDTH)


@pytest.fixture(scope="module")
def wanted(saved):
    return expected(saved(), TEXTS)


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "data.jsonl")


@pytest.fixture
def embed(saved, data, tmp_path):
    def run(*options, model=None, data=data, output=tmp_path / "out.npy"):
        arguments = [model or saved(), "--data", data, "--output", output, *options]
        return json.loads(run_command("embed", *arguments, "--json"))

    return run


@pytest.fixture
def interrupt(embed, monkeypatch):
    """Leaves a run unfinished, with 48 records done in three parts."""

    def run(*options, **places):
        calls, real = iter(range(3)), Encoder.embed

        def failing(*arguments, **keywords):
            if next(calls, None) is None:
                raise OSError("cut")
            return real(*arguments, **keywords)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="cut"):
            patch.setattr(Encoder, "embed", failing)
            patch.setattr(_job, "_MAX_CHUNK_RECORDS", 1)
            patch.setattr(_job, "_MAX_PART_BYTES", 1)
            embed(*options, **places)

    return run


@pytest.mark.parametrize("name", ["out.npy", "out.PARQUET"])
def test_a_run_goes_on_where_it_stopped(embed, interrupt, wanted, origin, name):
    for shard in range(3):
        write_lines(origin.bucket / f"data-{shard}.jsonl", TEXTS[shard * 50 : shard * 50 + 50])
    path = origin.bucket / "new" / name
    places = {"data": origin.s3("data-*.jsonl"), "output": path}
    interrupt(**places)
    assert not path.exists()
    done = embed(**places)
    assert (done["records"], done["resumed_at"], done["width"]) == (150, 48, WIDTH)
    assert_close(read_vectors(path), wanted)
    assert list(path.parent.iterdir()) == [path]
    first = path.read_bytes()
    with pytest.raises(FileExistsError, match="pass --overwrite"):
        embed(**places)
    assert embed("--overwrite", **places)["resumed_at"] == 0
    assert path.read_bytes() == first


@pytest.mark.parametrize(
    ("protocol", "server", "name"),
    [("s3", "seaweedfs", "a.parquet"), ("az", "azurite", "a.npy"), ("gs", "gcs_emulator", "a.npy")],
)
def test_the_output_may_be_in_a_bucket(
    embed, interrupt, wanted, request, monkeypatch, tmp_path, protocol, server, name
):
    options = request.getfixturevalue(server)
    for each in {"gs": ["gs", "gcs"], "az": ["az", "abfs"]}.get(protocol, [protocol]):
        monkeypatch.setitem(fsspec.config.conf, each, options)
    store = fsspec.filesystem(protocol, use_listings_cache=False)
    interrupt(output=(url := f"{protocol}://bucket/vectors/{name}"))
    assert embed(output=url)["resumed_at"] == 48
    assert store.find("bucket/vectors") == [f"bucket/vectors/{name}"]
    store.get_file(url, str(tmp_path / name))
    assert_close(read_vectors(tmp_path / name), wanted)


def test_a_killed_run_resumes_and_shows_its_progress(saved, embed, wanted, tmp_path):
    data = write_lines(tmp_path / "many.jsonl", TEXTS * 40)
    eager = "from millpond.engine.models._embedding import _job as j; j._MAX_CHUNK_RECORDS = 1; "
    eager += "j._MAX_PART_BYTES = 1; from millpond.cli import main; main()"
    arguments = ["embed", saved(), "--data", data, "--output", "out.npy"]
    screen, terminal = pty.openpty()
    options = {"cwd": tmp_path, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen([sys.executable, "-c", eager, *arguments], **options) as process:
        os.close(terminal)
        shown = b""
        while b"/6000" not in shown:
            shown += os.read(screen, 4096)
        while not list(tmp_path.glob("out.npy.unfinished/*.part")):
            time.sleep(0.002)
        process.kill()
    os.close(screen)
    assert 0 < embed(data=data)["resumed_at"] < 6000
    assert_close(np.load(tmp_path / "out.npy"), np.tile(wanted, (40, 1)))
    assert not (tmp_path / "out.npy.unfinished").exists()


def test_a_run_that_fails_while_it_joins_its_parts_loses_nothing(
    embed, wanted, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_output, "_regroup", lambda *_: 1 / 0)
        embed(output=tmp_path / "out.parquet")
    monkeypatch.setattr(_output, "_ROW_GROUP_BYTES", 64 * 4 * WIDTH)
    assert embed(output=tmp_path / "out.parquet")["resumed_at"] == 150
    assert_close(read_vectors(tmp_path / "out.parquet"), wanted)
    assert pyarrow.parquet.read_metadata(tmp_path / "out.parquet").num_row_groups == 3


def test_a_run_never_mixes_models_options_or_data(embed, interrupt, copied, data, tmp_path):
    interrupt()
    other = copied()
    edit(other / "1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(ValueError, match=r"began with another model.*--overwrite"):
        embed(model=other)
    shutil.copy(save_bare_encoder(tmp_path / "2", seed=1) / "model.safetensors", other)
    edit(other / "1_Pooling/config.json", pooling_mode="mean")
    with pytest.raises(ValueError, match="began with another model"):
        embed(model=other)
    for option, value in [("--prompt", "a; b"), ("--precision", "reduced"), ("--field", "n")]:
        with pytest.raises(ValueError, match=f"began with {option} '.*', not '{value}'"):
            embed(option, value)
    write_lines(data, TEXTS[::-1])
    with pytest.raises(ValueError, match=r"data\.jsonl changed .* began; pass --overwrite"):
        embed()
    assert embed("--overwrite", model=other)["resumed_at"] == 0
    assert_close(np.load(tmp_path / "out.npy"), expected(other, TEXTS[::-1]))


def test_a_run_resumes_with_a_copy_of_its_model(embed, interrupt, copied):
    interrupt()
    assert embed("--overwrite", model=copied())["resumed_at"] == 48


@pytest.mark.parametrize(("part", "resumed_at"), [(1, 16), (2, 32)])
def test_a_damaged_part_is_made_again(embed, interrupt, wanted, tmp_path, part, resumed_at):
    interrupt()
    path = sorted(tmp_path.glob("*.unfinished/*.part"))[part]
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    if part == 1:
        with pytest.raises(OSError, match="was damaged or removed; run the command again"):
            embed()
        assert not (tmp_path / "out.npy").exists()
    assert embed()["resumed_at"] == resumed_at
    assert_close(np.load(tmp_path / "out.npy"), wanted)


def test_a_state_from_a_later_release_is_refused(embed, interrupt, tmp_path):
    interrupt()
    edit(tmp_path / "out.npy.unfinished/state.json", version=2)
    with pytest.raises(ValueError, match="written by a newer millpond"):
        embed()


def test_the_text_is_found_in_other_formats(embed, wanted, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number, text in enumerate(TEXTS):
            for field, content in {"cls": b"1", "txt": text.encode("utf-8-sig")}.items():
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    with open(tmp_path / "a.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("id", "Body"), *enumerate(TEXTS)])
    table = pyarrow.table({"title": ["x"] * 150, "body": TEXTS})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=40)
    with pytest.raises(ValueError, match="has 'title', 'body'; say with --field"):
        embed(data=tmp_path / "a.parquet")
    for name, *options in [["a.tar"], ["a.csv"], ["a.parquet", "--field", "body"]]:
        embed("--overwrite", *options, data=tmp_path / name)
        assert_close(np.load(tmp_path / "out.npy"), wanted)


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ({"text": None}, "has null for 'text'"),
        ({"text": ["a"]}, "has list for 'text', and not text"),
        ({"other": "a"}, "has no 'text', only 'other'"),
        ({"text": "\ud800"}, "has a 'text' that is not valid UTF-8"),
    ],
)
def test_a_record_without_text_is_named(embed, saved, wanted, data, capsys, record, fault):
    lines = data.read_text().splitlines()
    lines[70:72] = json.dumps(record), json.dumps({"text": ""})
    data.write_text("\n".join(lines))
    with pytest.raises(ValueError, match=rf"record 70 .* of {data} {fault}; .*--allow-missing"):
        embed()
    done, warnings = embed("--allow-missing"), capsys.readouterr().err.splitlines()
    assert (done["resumed_at"], done["missing"], done["empty"]) == (64, 1, 1)
    assert [line.split()[1:3] for line in warnings] == [["record", "70"], ["record", "71"]]
    rows = [wanted[:70], np.zeros((1, WIDTH), "f"), expected(saved(), [""]), wanted[72:]]
    assert_close(np.load(data.with_name("out.npy")), np.concatenate(rows))


def test_a_damaged_record_stops_the_run_unless_it_may_be_skipped(embed, wanted, data):
    data.write_text(data.read_text().replace('{"n": 70,', '{"n" 70,'))
    with pytest.raises(ValueError, match="--skip-damaged"):
        embed()
    embed("--skip-damaged")
    assert_close(np.load(data.with_name("out.npy")), np.delete(wanted, 70, 0))


@pytest.mark.parametrize("name", ["out.npy", "out.parquet"])
def test_no_records_give_no_rows(embed, tmp_path, name):
    table = pyarrow.table({"text": pyarrow.array([], pyarrow.string())})
    pyarrow.parquet.write_table(table, tmp_path / "none.parquet")
    embed(data=tmp_path / "none.parquet", output=tmp_path / name)
    assert read_vectors(tmp_path / name).shape == (0, WIDTH)


def test_an_output_that_cannot_be_is_refused_before_any_work(embed, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), table := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="is a file of the dataset"):
        embed("--overwrite", data=table, output=table)
    with pytest.raises(ValueError, match=r"name a \.npy or a \.parquet file"):
        embed(output=tmp_path / "out.csv")
    assert sorted(os.listdir(tmp_path)) == ["a.parquet", "data.jsonl"]


def test_the_vectors_are_never_all_in_memory(embed, tmp_path, monkeypatch):
    embed()
    monkeypatch.setattr(_job, "_MAX_PART_BYTES", 2**20)
    monkeypatch.setattr(_job, "_MAX_CHUNK_RECORDS", 1)
    monkeypatch.setattr(Encoder, "width", 2**15)
    monkeypatch.setattr(
        Encoder, "embed", lambda _, texts, prompt: np.ones((len(texts), 2**15), "f")
    )
    tracemalloc.start()
    try:
        embed("--overwrite", data=write_lines(tmp_path / "many.jsonl", TEXTS * 5))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "out.npy").stat().st_size / 4
    (tmp_path / "out.npy").unlink()


def test_a_cluster_gives_the_same_file(embed, interrupt, saved, copied, tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    quiet = {"dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", **quiet}
    interrupt()
    with (
        LocalCluster(scheduler_kwargs=scheduler, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        monkeypatch.context() as patch,
    ):
        patch.setattr(Encoder, "embed", None)  # in this process
        patch.chdir(copied().parent)
        assert embed("--scheduler", cluster.scheduler_address, model="model")["resumed_at"] == 48
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        patch.setattr(Encoder, "_digest", lambda _: "another")
        with pytest.raises(ValueError, match="a worker finds another model"):
            embed("--scheduler", cluster.scheduler_address, output="other.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), load_encoder(saved()).embed(TEXTS))
