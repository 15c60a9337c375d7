"""An unfinished run's folder, from which the run resumes.

state.json says what the run is made of, and is written once. Each part holds the vectors of some
consecutive records, after a line of JSON with the loader's position behind them. Its name is
RUN-FIRST-STOP-CHECKSUM.part, where RUN is a digest of state.json. So a part appears in one step,
and the run has come as far as its parts reach without a gap.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from ....fs._access import Store
from ....tensor_io.checkpoints._saving import Destination
from .._settings import Settings

STATE_FILE = "state.json"
STATE_FORMAT, STATE_VERSION = "millpond.embed", 1
VECTOR_TYPE = np.dtype("<f4")
_PART_NAME = re.compile(r"([0-9a-f]{16})-(\d{12})-(\d{12})-([0-9a-f]{16})\.part")
_MAX_FILE_BYTES = 2**30


class _Part(NamedTuple):
    run: str
    first: int
    stop: int
    checksum: str

    @property
    def name(self) -> str:
        return f"{self.run}-{self.first:012}-{self.stop:012}-{self.checksum}.part"


class Parts:
    def __init__(self, store: Store, path: str, width: int) -> None:
        self._store, self._path, self._width = store, path, width
        self._folder, self.url = Destination(store, path), store.describe(path)
        self._run = ""
        self._chain: list[_Part] = []

    @property
    def records(self) -> int:
        """How many have their vectors here."""
        return self._chain[-1].stop if self._chain else 0

    def read_state(self) -> Settings | None:
        if (data := self._read(STATE_FILE)) is None:
            return None
        state = Settings.parse(data, f"{self.url}/{STATE_FILE}")
        if state.get("format") != STATE_FORMAT:
            raise state.invalid("format", STATE_FORMAT)
        if state.count("version") > STATE_VERSION:
            raise ValueError(
                f"{state.source} was written by a newer millpond; upgrade to resume it"
            )
        self._run = xxh3_64_hexdigest(data)
        return state

    def begin(self, facts: Mapping[str, Any]) -> None:
        self._remove_parts()
        data = json.dumps({"format": STATE_FORMAT, "version": STATE_VERSION, **facts}).encode()
        self._folder.put(STATE_FILE, [data])
        self._run, self._chain = xxh3_64_hexdigest(data), []

    def resume(self) -> dict[str, Any] | None:
        """The position after the last part, if there is a part."""
        matches = filter(None, map(_PART_NAME.fullmatch, self._names()))
        found = (_Part(it[1], int(it[2]), int(it[3]), it[4]) for it in matches)
        for part in sorted(it for it in found if it.run == self._run):
            if part.first == self.records < part.stop:
                self._chain.append(part)
        while self._chain:
            if last := self._open(self._chain[-1]):
                return last[0]
            self._chain.pop()
        return None

    def add(self, vectors: np.ndarray, position: Mapping[str, Any]) -> None:
        data = json.dumps(position).encode() + b"\n" + vectors.astype(VECTOR_TYPE).tobytes()
        part = _Part(self._run, self.records, self.records + len(vectors), xxh3_64_hexdigest(data))
        self._folder.put(part.name, [data])
        self._chain.append(part)

    def vectors(self) -> Iterator[np.ndarray]:
        for part in self._chain:
            if not (opened := self._open(part)):
                raise OSError(
                    f"{self.url}/{part.name} was damaged or removed; "
                    "run the command again to go on from there"
                )
            yield opened[1]

    def remove(self) -> None:
        """The state goes last, so that a run that is killed here can still be finished."""
        self._remove_parts()
        self._discard(STATE_FILE)
        if self._store.is_local:
            with suppress(OSError):  # it holds someone else's files
                self._store.fs.rmdir(self._path)

    def _open(self, part: _Part) -> tuple[dict[str, Any], np.ndarray] | None:
        """None for a damaged part, which is removed."""
        data = self._read(part.name) or b""
        line, _, body = data.partition(b"\n")
        size = (part.stop - part.first) * self._width * VECTOR_TYPE.itemsize
        if xxh3_64_hexdigest(data) != part.checksum or len(body) != size:
            self._discard(part.name)
            return None
        position = Settings.parse(line, f"{self.url}/{part.name}").values
        return dict(position), np.frombuffer(body, VECTOR_TYPE).reshape(-1, self._width)

    def _read(self, name: str) -> bytes | None:
        try:
            blob = self._store.open(self._store.join(self._path, name))
        except FileNotFoundError:
            return None
        return blob.read(0, min(blob.size, _MAX_FILE_BYTES))

    def _names(self) -> list[str]:
        try:
            paths = self._store.fs.ls(self._path, detail=False)
        except FileNotFoundError:
            return []
        return [self._store.split(path.rstrip("/"))[1] for path in paths]

    def _remove_parts(self) -> None:
        names = self._names()
        for name in sorted(filter(_PART_NAME.fullmatch, names), reverse=True):
            self._discard(name)
        if names:
            self._folder.clear_litter(names, lambda it: it == STATE_FILE or it.endswith(".part"))

    def _discard(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._store.fs.rm_file(self._store.join(self._path, name))
