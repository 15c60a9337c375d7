"""A description of the shards that stays small however many there are, yet names one that changed.

Each shard has a hash. The state keeps one digest of all of them, and a table in which every shard
is XORed into one cell of each row. A shard whose cells all differ is the one that changed. The
names are XORed together too, which gives back the name of a shard that has gone.
"""

import base64
import functools
import hashlib
import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..._validation import (
    DamageError,
    require,
)
from .._errors import DatasetChangedError
from .._shards import ChunkCatalog, numbering_in

_ROWS, _CELLS = 5, 32
_ADVICE = "since the state was saved; restore the data, or start the epoch anew with set_epoch"


def _digest(*parts: object) -> bytes:
    text = "\0".join(map(str, parts)).encode(errors="surrogateescape")
    return hashlib.blake2b(text, digest_size=8).digest()


class Fingerprint:
    def __init__(self, catalog: ChunkCatalog) -> None:
        self._catalog = catalog
        pairs = list(zip(catalog.names, catalog.shards, strict=True))
        layouts = b"".join(_digest(name, shard.blob.size, shard.layout) for name, shard in pairs)
        if catalog.given_index is not None:
            layouts += catalog.given_index.tobytes()
        versions = b"".join(_digest(name, s.blob.size, s.blob.version) for name, s in pairs)
        hashes = np.frombuffer(versions, "<u2").reshape(-1, 4)
        self._cells = np.frombuffer(versions, np.uint8).reshape(-1, 8)[:, :_ROWS] % _CELLS
        self._table = np.zeros((_ROWS, _CELLS), "<u2")
        np.bitwise_xor.at(self._table, (np.arange(_ROWS), self._cells), hashes[:, 3:] | 1)
        names = (name.encode(errors="surrogateescape") for name in catalog.names)
        self._names = functools.reduce(operator.xor, (int.from_bytes(n, "little") for n in names))
        self.saved: dict[str, Any] = {
            "shards": len(pairs),
            "format": catalog.shards[0].layout,
            "layout": hashlib.blake2b(layouts, digest_size=16).hexdigest(),
            "versions": hashlib.blake2b(versions, digest_size=16).hexdigest(),
            "table": base64.b64encode(self._table.tobytes()).decode(),
            "names": f"{self._names:x}",
            "numbering": catalog.numbering,
        }

    def has_layout(self, saved: Mapping[str, Any]) -> bool:
        return require(saved, "layout") == self.saved["layout"]

    def require_same(self, saved: Mapping[str, Any], *, check_versions: bool) -> None:
        """Raises DatasetChangedError, or DamageError if `saved` is not a fingerprint."""
        same_layout = self.has_layout(saved)
        if same_layout and (
            require(saved, "versions") == self.saved["versions"] or not check_versions
        ):
            return
        message = f"{self._explain(saved)} {_ADVICE}"
        if same_layout:
            message += ". If the files were only copied, pass check_versions=False"
        raise DatasetChangedError(message)

    def _explain(self, saved: Mapping[str, Any]) -> str:
        before, now = require(saved, "shards", int), self.saved["shards"]
        table_text, names_text = require(saved, "table", str), require(saved, "names", str)
        try:
            cells, names = base64.b64decode(table_text), int(names_text, 16)
        except ValueError as cause:
            raise DamageError(str(cause)) from cause
        if len(cells) != self._table.nbytes or names < 0:
            raise DamageError("its description of the shards is malformed")
        table = np.frombuffer(cells, "<u2").reshape(_ROWS, _CELLS)
        differs = table != self._table
        evidence = differs[np.arange(_ROWS), self._cells].sum(axis=1)
        if before == now + 1 and differs.sum() <= _ROWS:
            gone = names ^ self._names
            name = gone.to_bytes(-(-gone.bit_length() // 8), "little").decode(errors="replace")
            return f"the shard {name} has been removed"
        if len(suspects := np.flatnonzero(evidence == _ROWS)):
            urls = ", ".join(self._catalog.shards[at].blob.url for at in suspects[:3])
            more = f" and about {len(suspects) - 3} more" if len(suspects) > 3 else ""
            counts = f" (there were {before} shards, now {now})" if before != now else ""
            return f"{urls}{more} changed or appeared{counts}"
        if before != now:
            return f"the dataset has gone from {before} shards to {now}"
        if require(saved, "format") != self.saved["format"]:
            return f"the format has changed from {saved['format']} to {self.saved['format']}"
        return "the shards have been put in another order"


def fingerprint_of(catalog: ChunkCatalog) -> Fingerprint:
    """The catalog keeps it, for all of a dataset's loaders."""
    catalog.fingerprint = catalog.fingerprint or Fingerprint(catalog)
    return catalog.fingerprint


def catalog_described(
    saved: Mapping[str, Any], opened: ChunkCatalog, *, check_versions: bool
) -> ChunkCatalog:
    """The opened catalog, or its twin if the state numbers the samples otherwise.

    Raises as `Fingerprint.require_same` does.
    """
    catalog = opened
    if numbering_in(saved) != opened.numbering:
        fits = fingerprint_of(opened).has_layout(saved)
        if not (fits and all(shard.is_unrevised() for shard in opened.shards)):
            with suppress(ValueError):
                catalog = opened.twin()
            if fits and catalog is opened:
                raise DatasetChangedError(f"the samples are numbered otherwise {_ADVICE}")
    fingerprint_of(catalog).require_same(saved, check_versions=check_versions)
    return catalog
