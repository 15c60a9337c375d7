"""torch.distributed.checkpoint: a `.metadata` pickle that places torch.save archives in files."""

import io
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .....fs._objects import Blob
from ...._errors import FormatError
from ...._validation import (
    DamageError,
    expect,
    require,
)
from ..._layout import (
    MAX_DEPTH,
    MAX_HEADER_BYTES,
    SHARED,
    Access,
    Box,
    ByteRange,
    ByteSource,
    Contents,
    Folder,
    Joined,
    Leaf,
    Manifest,
    Placeholder,
    Span,
    TensorEntry,
    TensorPiece,
    TensorSpec,
    checked_sizes,
    parsing,
    part_of,
    plain_spec,
    read_index_file,
    row_major_strides,
    warn_left_out,
    whole,
)
from .._sniff import read_file
from ._allowlist import torch_dtype
from ._flatten import ROOT_NAME
from ._unpickle import Unpickled

_KIND = "distributed checkpoint"
_RANK_FILES, _RANKS_AT_ONCE = (".metadata", "_0.distcp"), 8
_MAX_GAPS = 64  # in one list
_ARCHIVE_SLACK = 2**12  # bounds the bytes before the data in an archive of one tensor

_Places = dict[tuple[str, tuple[int, ...] | None], dict[str, Any]]


class DistributedContents(Contents):
    """With what torch's own planners need."""

    values: Mapping[str, ByteSource | Placeholder]  # the archive of each value that is no tensor
    paths: object  # the keys that lead to each name


class _Plan(NamedTuple):
    """What one metadata file says, or all the ranks' files together."""

    items: dict[Any, list[Placeholder]]  # each rank's description of each name
    places: _Places
    paths: dict[Any, Any]

    def manifest(self, url: str) -> Manifest:
        files = {place["relative_path"] for place in self.places.values()}
        return Manifest(sorted(files), partial(_assemble, url, *self))


def read_distributed(source: ByteSource, name: str) -> Manifest:
    return _read_plan(source).manifest(source.url)


def read_ranks(source: ByteSource, name: str, folder: Folder) -> Manifest:
    """Saved without collectives, each rank has a metadata file that knows only its own pieces."""
    if not re.fullmatch(r"__\d+\.metadata", name):
        return read_distributed(source, name)
    count = 0
    while True:  # a rank that wrote data and no metadata did not finish, so both are looked for
        ranks = range(count, count + max(_RANKS_AT_ONCE, count))
        found = folder.existing([f"__{n}{end}" for n in ranks for end in _RANK_FILES])
        present = [n for n in ranks if any(f"__{n}{end}" in found for end in _RANK_FILES)]
        count = max(present, default=count - 1) + 1
        if not present:
            break
    blobs = folder.open([f"__{rank}.metadata" for rank in range(max(1, count))])
    for blob in blobs.values():
        blob.prefetch(0, min(blob.size, MAX_HEADER_BYTES))
    joined, repeated = _Plan({}, {}, {}), set[str]()
    for blob in blobs.values():
        items, places, paths = _read_plan(ByteRange(blob))
        for key, described in items.items():
            joined.items.setdefault(key, []).extend(described)
        for key, place in places.items():
            if joined.places.setdefault(key, place) is not place:
                repeated.add(key[0])
        joined.paths.update(paths)
    why = "several ranks saved them whole, and only the lowest rank's are read"
    warn_left_out(source.url, [f"the other copies of {name}" for name in sorted(repeated)], why)
    return joined.manifest(source.url)


def _read_plan(source: ByteSource) -> _Plan:
    with parsing(source.url, _KIND):
        state = _attributes(Unpickled(io.BytesIO(read_index_file(source))).value)
        places: _Places = {}
        for key, value in require(state, "storage_data", dict).items():
            index, place = _attributes(key), _attributes(value)
            corner = index.get("offset")
            corner = None if corner is None else checked_sizes(corner, what="a shard")
            places[require(index, "fqn", str), corner] = place
            require(place, "relative_path", str)
            listed = place.get("transform_descriptors")
            if extensions := expect(listed, list | tuple | None, "a list of extensions"):
                names = [expect(each, str, "an extension's name") for each in extensions]
                raise FormatError(
                    f"{source.url} was saved through the stream extensions {names!s:.100}; "
                    "save it without them"
                )
        listed = require(state, "state_dict_metadata", dict)
        items = {name: [expect(item, Placeholder, "a record")] for name, item in listed.items()}
    paths = state.get("planner_data")
    return _Plan(items, places, paths if isinstance(paths, dict) else {})


def _attributes(value: object) -> dict[Any, Any]:
    """The fields of one of the dataclasses that make up the pickle."""
    return expect(expect(value, Placeholder, "a record").state, dict, "a record's state")


def _declared_dtype(properties: Placeholder) -> np.dtype | None:
    match properties.state:
        case {"dtype": Placeholder() as dtype} | [Placeholder() as dtype, *_]:
            return torch_dtype(dtype)
    raise DamageError("a tensor has no dtype")


def _assemble(
    url: str,
    items: dict[Any, list[Placeholder]],
    places: _Places,
    paths: dict[Any, Any],
    blobs: Mapping[str, Blob],
) -> Contents:
    def extent(place: dict[str, Any], name: str) -> tuple[int, ...]:
        return checked_sizes([require(place, "offset"), require(place, "length")], what=repr(name))

    def archive(name: str, corner: tuple[int, ...] | None) -> ByteSource:
        place = require(places, (name, corner))
        return part_of(blobs[place["relative_path"]], *extent(place, name), name=name)

    def chunk_at(name: str, corner: tuple[int, ...], spec: TensorSpec) -> TensorEntry:
        place = require(places, (name, corner))
        file, (start, size) = place["relative_path"], extent(place, name)
        if size != spec.nbytes:  # an archive is always larger than its data
            return _Chunk(archive(name, corner), spec, name)
        # The writer's safetensors serialization puts one such file after the other values.
        if (file, start) not in tables:
            rest = part_of(blobs[file], start, max(0, blobs[file].size - start), name=name)
            tables[file, start] = read_file(rest)
        return _described(tables[file, start], name, spec, name=name, url=blobs[file].url)

    tables: dict[tuple[str, int], Contents] = {}
    entries: dict[str, TensorEntry] = {}
    values: dict[str, ByteSource | Placeholder] = {}
    with parsing(url, _KIND):
        listed_chunks = 0
        for name, described in items.items():
            if not isinstance(name, str):
                raise DamageError("a name is not text")
            if described[0].name.endswith(".BytesStorageMetadata"):
                values[name] = archive(name, None)
                continue
            ranks = [_attributes(item) for item in described]
            if (dtype := _declared_dtype(require(ranks[0], "properties", Placeholder))) is None:
                values[name] = Placeholder("torch._utils._rebuild_tensor_v3")
                continue
            full, *others = (plain_spec(dtype, require(it, "size"), name=name) for it in ranks)
            if any(other != full for other in others):
                raise DamageError(f"its ranks give {name!r} different shapes")
            pieces: list[TensorPiece] = []
            taken: set[tuple[int, ...]] = set()
            for fields in ranks:
                for chunk in map(_attributes, require(fields, "chunks", list | tuple)):
                    corner = checked_sizes(require(chunk, "offsets"), what=repr(name))
                    spec = plain_spec(dtype, require(chunk, "sizes"), name=name)
                    if spec.size and corner not in taken:
                        pieces.append(TensorPiece(corner, chunk_at(name, corner, spec)))
                        taken.add(corner)
            listed_chunks += len(pieces)
            if listed_chunks > len(places):
                raise DamageError("it lists more shards than it stores")
            entries[name] = Joined(full, pieces, name=name)
    unread = [name for name, value in values.items() if isinstance(value, Placeholder)]
    warn_left_out(url, unread, "NumPy lacks their dtypes; load them with PyTorch's own reader")
    nest = partial(_nest, url, list(items), paths, entries, values)
    contents = DistributedContents(entries, partial(_read_values, values), nest)
    contents.values, contents.paths = values, paths
    return contents


def _described(stored: Contents, key: str, spec: TensorSpec, *, name: str, url: str) -> TensorEntry:
    entry = stored.entries([key])[key] if key in stored.names else None
    if entry is None or entry.spec != spec:
        raise FormatError(
            f"{url} does not hold the shard of {name!r} that .metadata "
            "describes; they are from different saves, so download or save them again"
        )
    return entry


def _nest(
    url: str,
    names: list[str],
    paths: dict[Any, Any],
    entries: Mapping[str, TensorEntry],
    values: Mapping[str, ByteSource | Placeholder],
) -> Any:
    """`paths` gives the keys that lead to each name: text for a dict, and a number for a list."""
    _prefetch(values)
    root = _Branch()
    with parsing(url, _KIND):
        for name in names:
            path = paths.get(name, [name])
            if not 0 < len(expect(path, list | tuple, "a path")) <= MAX_DEPTH:
                raise DamageError(f"the path of {name!r} is empty or too long")
            *above, last = (expect(key, str | int, "a key") for key in path)
            branch = root
            for key in above:
                branch = expect(branch.setdefault(key, _Branch()), _Branch, f"a part of {name!r}")
            if last in branch:
                raise DamageError(f"{name!r} has the place of another value")
            if name in entries:
                branch[last] = Leaf(name, entries[name], "torch")
            else:
                value = values[name]
                branch[last] = (
                    value if isinstance(value, Placeholder) else read_file(value).nest(url)
                )
        return root.finished()


class _Branch(dict[str | int, Any]):
    def finished(self) -> Any:
        """A list lacks its empty dicts, since DCP stores nothing of them."""
        parts = {k: v.finished() if isinstance(v, _Branch) else v for k, v in self.items()}
        indexes = [key for key in parts if isinstance(key, int)]
        if not indexes or len(indexes) < len(parts):
            return parts
        if min(indexes) < 0 or max(indexes) >= len(indexes) + _MAX_GAPS:
            raise DamageError("a list has an index that is out of range")
        return [parts.get(index, {}) for index in range(max(indexes) + 1)]


def _prefetch(values: Mapping[str, ByteSource | Placeholder]) -> None:
    for source in values.values():
        if isinstance(source, ByteSource):
            source.locate(0, source.size).prefetch()


def _read_values(values: Mapping[str, ByteSource | Placeholder]) -> dict[str, Any]:
    _prefetch(values)
    metadata = {}
    for name, source in values.items():
        if isinstance(source, Placeholder):
            metadata[name] = source
            continue
        contents = read_file(source)
        found = contents.metadata()
        # Tensors inside a value that DCP did not open come with that value.
        for key, entry in contents.entries(contents.names).items():
            found[key] = entry.read(whole(entry.spec.shape), SHARED)
        metadata[name] = found[ROOT_NAME] if found.keys() == {ROOT_NAME} else found
    return metadata


class _Chunk(TensorEntry):
    """One rank's piece of a tensor: an archive of its own, opened when the piece is first read."""

    def __init__(self, archive: ByteSource, spec: TensorSpec, name: str) -> None:
        self._archive, self.spec, self._name = archive, spec, name

    @cached_property
    def _stored(self) -> TensorEntry:
        stored, url = read_file(self._archive), self._archive.url
        return _described(stored, ROOT_NAME, self.spec, name=self._name, url=url)

    def spans(self, box: Box) -> Iterator[Span]:
        """The archive's two ends, and the box's extent if the layout is row-major, as is usual."""
        archive, itemsize = self._archive, self.spec.dtype.itemsize
        strides = row_major_strides(self.spec.shape)
        first, last = (
            itemsize * sum(indices[end] * n for indices, n in zip(box, strides, strict=True))
            for end in (0, -1)
        )
        yield archive.locate(0, _ARCHIVE_SLACK)
        yield archive.locate(first, last + _ARCHIVE_SLACK)
        yield archive.locate(max(0, archive.size - _ARCHIVE_SLACK), archive.size)

    def read(self, box: Box, access: Access) -> np.ndarray:
        return self._stored.read(box, access)
