"""Pins and leases: what keeps a local copy in the cache folder when no process is using it.

`v1/holds/NAME` is an entry file. Its payload is a line of JSON, with "format": 1 and the fields of
`Hold`, and then whatever the holder wants kept with it. Holds are no entries, so neither eviction
nor `cache clear` reaches them.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from .._base import FileVersion
from ._entry_file import EntryWriter, read_payload, read_trailer

_FORMAT = 1
_HOLD_NAME = re.compile(r"[0-9a-f]{32}")


class Hold(NamedTuple):
    name: str
    url: str  # free of credentials
    trees: list[str]  # one, but for the moment in which a pin moves to a new version
    whole_files: list[str]
    made: float
    until: float | None  # None for a pin
    links: list[str]  # symlinks that follow a pin
    subjects: list[str]  # by which readers find the attachment
    attachment: bytes = b""

    @property
    def is_pin(self) -> bool:
        return self.until is None

    @property
    def stored_bytes(self) -> int:
        """Roughly."""
        return len(self.attachment) + 48 * len(self.whole_files) + 1024

    @property
    def has_expired(self) -> bool:
        return self.until is not None and self.until <= time.time()


class Holds:
    """Anyone may read them. Only the holder of the lock named "holds" changes them."""

    def __init__(self, root: str) -> None:
        self._folder = f"{root}/holds"
        self._parsed: dict[str, tuple[FileVersion | None, Hold | None]] = {}

    def __iter__(self) -> Iterator[Hold]:
        """Those in force."""
        return (hold for hold in self._load().values() if hold and not hold.has_expired)

    def get(self, name: str) -> Hold | None:
        return next((hold for hold in self if hold.name == name), None)

    def on_tree(self, tree: str) -> list[Hold]:
        return [hold for hold in self if tree in hold.trees]

    def put(self, hold: Hold) -> None:
        """It reaches the disk before it takes the old one's place, so a power cut leaves one."""
        header = {"format": _FORMAT, **hold._asdict()}
        del header["attachment"]
        os.makedirs(self._folder, 0o700, exist_ok=True)
        draft = f"{self._folder}/draft"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            writer = EntryWriter(descriptor, hold.name)
            writer.write(json.dumps(header).encode() + b"\n" + hold.attachment)
            writer.finish("hold")
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.rename(draft, f"{self._folder}/{hold.name}")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._folder}/{name}")

    def remove_expired(self) -> None:
        for name, hold in self._load().items():
            if hold and hold.has_expired:
                self.remove(name)

    def _load(self) -> dict[str, Hold | None]:
        names, parsed = list[str](), dict[str, tuple[FileVersion | None, Hold | None]]()
        with suppress(OSError):
            names = os.listdir(self._folder)
        for name in filter(_HOLD_NAME.fullmatch, names):
            version, known = FileVersion.at(f"{self._folder}/{name}"), self._parsed.get(name)
            parsed[name] = known if known and known[0] == version else (version, self._read(name))
        self._parsed = parsed
        return {name: hold for name, (_, hold) in parsed.items()}

    def _read(self, name: str) -> Hold | None:
        with suppress(OSError), open(f"{self._folder}/{name}", "rb", buffering=0) as file:
            trailer = read_trailer(file.fileno(), name)
            payload = read_payload(file.fileno(), trailer, 0, trailer.length)
            line, _, attachment = payload.partition(b"\n")
            header = json.loads(line)
            if header.pop("format") == _FORMAT:
                return Hold(**header, attachment=attachment)
        return None
