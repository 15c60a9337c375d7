"""One way into each dataset parser, with valid seeds, for property tests and the fuzzer."""

import itertools
import json
import tarfile
import zlib

import pyarrow as pa

from millpond.tensor_io import open_dataset
from tests.support import shards

_COLUMNS = {"n": [1, None], "l": [["x"], []], "d": pa.array(["a", "b"]).dictionary_encode()}
_MDS_COLUMNS = {"a": ("ndarray", None), "j": ("json", None), "n": ("int", 8)}
_MDS = shards.mds_bytes(_MDS_COLUMNS, [(b"\x08\4\1\7", b"[1]", bytes(8))] * 2)
_TOKENS, _MEGATRON_INDEX = shards.megatron_bytes([[1, 2, 3], [], [4]])
_DELTA_ACTIONS = [
    {"protocol": {"minReaderVersion": 3, "readerFeatures": ["deletionVectors"]}},
    {"metaData": {"schemaString": '{"fields": [{"name": "p", "type": "long"}]}'}},
    {"add": {"path": "a.jsonl", "partitionValues": {"p": "1"}}},
    {"remove": {"path": "b.jsonl"}},
]
_CARD = b"---\nconfigs:\n- data_dir: ''\n  data_files:\n  - {split: train, path: ['*.jsonl']}\n---"
_NO_CACHE = {"disk_bytes": 0, "memory_bytes": 0}


def _odd_tar():
    link, holes = tarfile.TarInfo("b.txt"), tarfile.TarInfo("c.bin")
    link.type, link.linkname = tarfile.LNKTYPE, "a.txt"
    holes.pax_headers = {"GNU.sparse.size": "9", "GNU.sparse.map": "4,1"}
    members = [("a.txt", b"x"), (link, b""), (holes, b"y")]
    return shards.tar_bytes(members, tarfile.PAX_FORMAT)[:4608]


def _of(*formats):
    return [shards.shard_bytes(format, range(3), 4) for format in formats]


# By target: the name of the file that is damaged, its seeds, and how the folder is opened.
_FILES = {
    "tar": ("a.tar", lambda: [_of("tar")[0][:7168], _odd_tar()], {}),
    "tfrecord": ("a.tfrecord", lambda: _of("tfrecord"), {}),
    "json": ("a.json", lambda: _of("json", "jsonl"), {"format": "json"}),
    "csv": ("a.csv", lambda: [*_of("csv"), b"sep=;\r\na;b;\r\n1.5;true;\r\n;;\r\n"], {}),
    "text": ("a.txt", lambda: [b"\xef\xbb\xbfa\r\n \nb"], {"format": "text"}),
    "packed": ("a.jsonl", lambda: _of("jsonl.gz", "csv.zst", "jsonl.bz2", "jsonl.xz"), {}),
    "parquet": ("a.parquet", lambda: [shards.parquet_bytes(_COLUMNS, store_schema=False)], {}),
    "arrow": (
        "a.arrow",
        lambda: [
            shards.arrow_bytes(_COLUMNS, rows=1),
            shards.arrow_bytes(_COLUMNS, kind="file", compression="zstd"),
        ],
        {},
    ),
    "mds": ("a.mds", lambda: [_MDS, shards.PACKERS["gz"](_MDS)], {}),
    "npy": ("a.npy", lambda: _of("npy"), {}),
    "llmc": (
        "a.bin",
        lambda: [shards.llmc_bytes(pa.array([1, 2], "uint16").to_numpy())],
        {"window": 1},
    ),
    "megatron": ("a.idx", lambda: [_MEGATRON_INDEX], {"format": "megatron"}),
    "delta": (
        f"_delta_log/{0:020}.json",
        lambda: ["\n".join(map(json.dumps, _DELTA_ACTIONS)).encode()],
        {},
    ),
    "card": ("README.md", lambda: [_CARD], {"split": "train"}),
}
TARGETS = [*_FILES, "index", "state"]


class Target:
    """`run` reads a damaged input in every way, and lets out any exception but a clear refusal."""

    def __init__(self, name, folder):
        self._name, self._folder = name, folder
        if name in ("delta", "card", "index", "state"):
            (folder / "a.jsonl").write_bytes(shards.shard_bytes("jsonl", range(9), 4))
        if name == "megatron":
            (folder / "a.bin").write_bytes(_TOKENS)
        if name == "index":
            open_dataset(folder, **_NO_CACHE).save_index(folder / "a.index")
            self._index = (folder / "a.index").read_bytes()
            start = len(self._index) - 24 - int.from_bytes(self._index[-24:-16], "little")
            self.seeds = [zlib.decompress(self._index[start:-24])]
        elif name == "state":
            self._data = open_dataset(folder, **_NO_CACHE)
            self.seeds = [self._state_after_a_batch(world_size) for world_size in (1, 2)]
        else:
            self.seeds = _FILES[name][1]()

    def _state_after_a_batch(self, world_size):
        next(iter(loader := self._data.loader(2, world_size=world_size)))
        return json.dumps(loader.state_dict() | {"dataset": None}).encode()

    def run(self, content):
        try:
            self._resume(content) if self._name == "state" else self._read(content)
        except (ValueError, FileNotFoundError) as error:
            expected = (str(self._folder), "state", "file needs", "window is for", "format is")
            if not any(part in str(error) for part in expected):
                raise

    def _read(self, content):
        if self._name == "index":
            name, options = "a.index", {"index": self._folder / "a.index"}
            content = shards.with_directory(self._index, lambda _: content)
        else:
            name, _, options = _FILES[self._name]
        (path := self._folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        data = open_dataset(self._folder, on_damage="skip", **options, **_NO_CACHE)
        list(itertools.islice(data.loader(16, collate=len), 4))
        data.__getitems__(range(min(64, len(data))))

    def _resume(self, content):
        try:
            state = json.loads(content)
        except (RecursionError, ValueError):
            return
        for world_size in (1, 3):
            loader = self._data.loader(2, world_size=world_size, collate=len)
            if isinstance(state, dict) and not state.get("dataset"):
                state["dataset"] = loader.state_dict()["dataset"]
            loader.load_state_dict(state)
            assert sum(loader) <= 9
