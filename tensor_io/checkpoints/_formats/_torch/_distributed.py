"""torch.distributed.checkpoint: a `.metadata` pickle that places torch.save archives in files."""

import io
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from .....fs._objects import Blob
from ...._errors import FormatError
from ..._layout import (
    MAX_HEADER_BYTES,
    SHARED,
    Access,
    Box,
    ByteRange,
    ByteSource,
    Contents,
    Joined,
    Placeholder,
    Span,
    TensorEntry,
    TensorPiece,
    TensorSpec,
    checked_sizes,
    parsing,
    plain_spec,
    row_major_strides,
)
from .._shards import Manifest
from .._sniff import read_file
from ._allowlist import torch_dtype
from ._flatten import ROOT_NAME
from ._legacy import is_legacy
from ._unpickle import Unpickled

_KIND = "distributed checkpoint"
_MODULE = b"torch.distributed.checkpoint.metadata"
_ARCHIVE_SLACK = 2**12  # bounds the bytes before the data in an archive of one tensor

_Places = dict[tuple[str, tuple[int, ...] | None], dict[str, Any]]


def read_manifest(source: ByteSource) -> Manifest | None:
    """None for a pickle that is not a distributed checkpoint's."""
    if is_legacy(source) or _MODULE not in source.read(0, 128):
        return None
    with parsing(source.url, _KIND):
        if source.size > MAX_HEADER_BYTES:
            raise ValueError(f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")
        state = Unpickled(io.BytesIO(source.read(0, source.size))).value.state
        places: _Places = {}
        for index, place in state["storage_data"].items():
            corner = index.state.get("offset")
            corner = None if corner is None else checked_sizes(corner, what="a shard")
            places[index.state["fqn"], corner] = place.state
            if extensions := place.state.get("transform_descriptors"):
                raise FormatError(
                    f"{source.url} was saved through the stream extensions {extensions!s:.100}; "
                    "save it without them"
                )
        files = {place["relative_path"] for place in places.values()}
        if not all(isinstance(file, str) for file in files):
            raise ValueError("a file name is not text")
        items = state["state_dict_metadata"]
    return Manifest(sorted(files), partial(_assemble, source.url, items, places))


def _assemble(
    url: str, items: dict[str, Placeholder], places: _Places, blobs: Mapping[str, Blob]
) -> Contents:
    def archive(name: str, corner: tuple[int, ...] | None) -> ByteSource:
        place = places[name, corner]
        blob = blobs[place["relative_path"]]
        start, size = checked_sizes([place["offset"], place["length"]], what=repr(name))
        if start + size > blob.size:
            raise FormatError(
                f"{blob.url} is truncated: {name!r} ends at byte {start + size:,} of "
                f"{blob.size:,}; download or save it again"
            )
        return ByteRange(blob, start, size)

    entries: dict[str, TensorEntry] = {}
    values: dict[str, ByteSource | Placeholder] = {}
    with parsing(url, _KIND):
        listed_chunks = 0
        for name, item in items.items():
            if not isinstance(name, str):
                raise ValueError("a name is not text")
            if item.name.endswith(".BytesStorageMetadata"):
                values[name] = archive(name, None)
                continue
            properties = item.state["properties"].state
            declared = properties["dtype"] if isinstance(properties, dict) else properties[0]
            if (dtype := torch_dtype(declared)) is None:
                values[name] = Placeholder("torch._utils._rebuild_tensor_v3")
                continue
            pieces = []
            for chunk in item.state["chunks"]:
                corner = checked_sizes(chunk.state["offsets"], what=repr(name))
                spec = plain_spec(dtype, chunk.state["sizes"], name=name)
                if spec.size:
                    pieces.append(TensorPiece(corner, _Chunk(archive(name, corner), spec, name)))
            listed_chunks += len(pieces)
            if listed_chunks > len(places):
                raise ValueError("it lists more shards than it stores")
            entries[name] = Joined(
                plain_spec(dtype, item.state["size"], name=name), pieces, name=name
            )
    return Contents("pytorch distributed", entries, partial(_read_values, values))


def _read_values(values: Mapping[str, ByteSource | Placeholder]) -> dict[str, Any]:
    for source in values.values():
        if isinstance(source, ByteSource):
            source.locate(0, source.size).prefetch()
    metadata = {}
    for name, source in values.items():
        if isinstance(source, Placeholder):
            metadata[name] = source
            continue
        contents = read_file(source)
        found = contents.metadata()
        # Tensors inside a value that DCP did not open come with that value.
        for key, entry in contents.entries(contents.names).items():
            found[key] = entry.read(tuple(map(range, entry.spec.shape)), SHARED)
        metadata[name] = found[ROOT_NAME] if found.keys() == {ROOT_NAME} else found
    return metadata


class _Chunk(TensorEntry):
    """One rank's piece of a tensor: an archive of its own, opened when the piece is first read."""

    def __init__(self, archive: ByteSource, spec: TensorSpec, name: str) -> None:
        self._archive, self.spec, self._name = archive, spec, name

    @cached_property
    def _stored(self) -> TensorEntry:
        contents = read_file(self._archive)
        entry = contents.entries(contents.names).get(ROOT_NAME)
        if entry is None or entry.spec != self.spec:
            raise FormatError(
                f"{self._archive.url} does not hold the shard of {self._name!r} that .metadata "
                "describes; they are from different saves, so download or save them again"
            )
        return entry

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
