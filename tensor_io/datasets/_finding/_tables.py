"""Folders that are tables, whose logs say which of their files hold live rows."""

import re
from collections.abc import Callable, Iterator
from datetime import date
from typing import Any
from urllib.parse import unquote

from ..._errors import FormatError
from ..._validation import DamageError, expect, load_json, require
from .._formats import ShardOptions, format_named
from .._shards import Damage, Sample
from ._entry import Entry

DELTA_LOG = "_delta_log/"
_LOG_FILE = re.compile(DELTA_LOG + r"(\d{20})\.(json|checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet)")
_TABLES = {
    "Delta": re.compile(f"/{DELTA_LOG}"),  # further down than the folder that was named
    "Iceberg": re.compile(r"/metadata/[^/]*\.metadata\.json\n"),
    "Hudi": re.compile(r"/\.hoodie/"),
}
# Features that change nothing for this reader, or that it looks for where they are used.
_KNOWN_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint"}
_KNOWN_FEATURES |= {"vacuumProtocolCheck", "variantType"}
_PARTITION_TYPES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("byte", "short", "integer", "long"), int),
    **dict.fromkeys(("float", "double"), float),
    "date": date.fromisoformat,
    "boolean": lambda text: text == "true",
}
_EXPORT = "export its rows to plain Parquet, or pass the list of its live files"


def live_files(url: str, entries: list[Entry], *, is_whole: bool = True) -> list[Entry]:
    """The entries as they are, unless they are a table's. `is_whole`: they are the whole folder."""
    if log := [each for each in entries if each.below.startswith(DELTA_LOG)]:
        try:
            live = _DeltaTable(url, log).live_files()
        except DamageError as cause:
            raise FormatError(f"the Delta log of {url} is damaged ({cause}); {_EXPORT}") from cause
        if is_whole and (missing := live.keys() - {each.below for each in entries}):
            raise FileNotFoundError(
                f"the Delta table {url} has rows in {min(missing)}, which is not in it; {_EXPORT}"
            )
        return [each._replace(fields=live[each.below]) for each in entries if each.below in live]
    names = "".join(f"/{each.below}\n" for each in entries)
    for kind, mark in _TABLES.items():
        if mark.search(names):
            way_out = "open each table's own folder" if kind == "Delta" else _EXPORT
            raise ValueError(f"{url} holds a {kind} table, with files of deleted rows; {way_out}")
    return entries


class _DeltaTable:
    """The state that a log's actions add up to."""

    def __init__(self, url: str, log: list[Entry]) -> None:
        self._url = url
        self._added: dict[str, Sample] = {}
        self._latest: dict[str, Sample] = {"protocol": {}, "metaData": {}}
        for entry in self._files_to_replay(log):
            added = {}
            for action in _records(entry):
                if remove := action.get("remove"):
                    self._added.pop(_path_of(remove), None)
                if add := action.get("add"):  # it stands, in whichever order one commit has both
                    added[_path_of(add)] = add
                if action.get("sidecar"):
                    raise self._unsupported("checkpoints with sidecar files")
                for name in self._latest.keys() & {name for name in action if action[name]}:
                    self._latest[name] = require(action, name, dict)
            self._added |= added

    def _unsupported(self, feature: str) -> ValueError:
        return ValueError(f"the Delta table {self._url} uses {feature}; {_EXPORT}")

    def _files_to_replay(self, log: list[Entry]) -> list[Entry]:
        """The last whole checkpoint, and the commits after it."""
        commits: dict[int, Entry] = {}
        checkpoints: dict[tuple[int, int], list[Entry]] = {}  # by version and number of parts
        for entry in log:
            if (match := _LOG_FILE.fullmatch(entry.below)) and match[2] == "json":
                commits[int(match[1])] = entry
            elif match:
                checkpoints.setdefault((int(match[1]), int(match[3] or 1)), []).append(entry)
        whole = [key for key, parts in checkpoints.items() if len(parts) == key[1]]
        base = max(whole, default=(-1, 0))
        later = sorted(version for version in commits if version > base[0])
        if not (whole or later) or later != list(range(base[0] + 1, base[0] + 1 + len(later))):
            raise self._unsupported("a log with gaps, or a newer kind of checkpoint")
        return [*checkpoints.get(base, []), *(commits[version] for version in later)]

    def live_files(self) -> dict[str, dict[str, Any]]:
        """Each file's partition values, by its path in the table."""
        protocol, metadata = self._latest["protocol"], self._latest["metaData"]
        features = expect(protocol.get("readerFeatures") or [], list, "the list of features")
        if unknown := sorted(set(map(str, features)) - _KNOWN_FEATURES):
            raise self._unsupported(", ".join(unknown))
        if protocol.get("minReaderVersion") not in (None, 1, 2, 3):
            raise self._unsupported("a newer protocol")
        if (
            _mapping(metadata.get("configuration")).get("delta.columnMapping.mode", "none")
            != "none"
        ):
            raise self._unsupported("column mapping")
        if any(add.get("deletionVector") for add in self._added.values()):
            raise self._unsupported("deletion vectors")
        schema = load_json(
            expect(metadata.get("schemaString", '{"fields": []}'), str, "the schema")
        )
        columns = require(expect(schema, dict, "the schema"), "fields", list)
        types = {str(it.get("name")): str(it.get("type")) for it in map(_mapping, columns)}
        return {path: _partition_of(add, types) for path, add in self._added.items()}


def _records(entry: Entry) -> Iterator[Sample]:
    format = format_named(entry.name.replace(".json", ".jsonl"))
    assert format
    shard, cursor = (
        format.open_shard(entry.store, entry.store.open(entry.path), ShardOptions()),
        None,
    )
    for chunk in range(shard.chunk_count):
        loaded, cursor = shard.load(chunk, cursor)
        for first in range(0, loaded.length, 1024):
            for record in loaded.take(list(range(first, min(first + 1024, loaded.length)))):
                if isinstance(record, Damage):
                    raise DamageError(f"{entry.name}: {record.reason}")
                yield record


def _path_of(action: object) -> str:
    return unquote(require(expect(action, dict, "an action"), "path", str))


def _mapping(value: Any) -> dict[str, Any]:
    """Parquet gives a map as a list of pairs."""
    try:
        return dict(value or {})
    except (TypeError, ValueError) as cause:
        raise DamageError(f"{value!r:.60} is not a map") from cause


def _partition_of(add: Sample, types: dict[str, str]) -> dict[str, Any]:
    values = _mapping(add.get("partitionValues"))
    try:
        return {
            name: _PARTITION_TYPES.get(types.get(name, ""), str)(str(text)) if text else None
            for name, text in values.items()
        }
    except ValueError as cause:
        raise DamageError(f"a partition's value is not of its type: {cause}") from cause
