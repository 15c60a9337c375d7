"""A diffusers pipeline: `model_index.json` names parts, and each model has a folder of its own."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import expect, load_json
from .._layout import (
    ByteRange,
    ByteSource,
    Contents,
    Folder,
    Manifest,
    MissingFileError,
    Parts,
    parsing,
    read_index_file,
)
from ._names import part_classes, weights_names
from ._sharded import read_headers
from ._sniff import read_manifest, sniff

_KIND = "diffusers pipeline"
_MAX_PARTS = 100
_WITHOUT_WEIGHTS = re.compile("Scheduler|Tokenizer|Processor|Extractor|Guid|Watermark")


def read_pipeline(source: ByteSource, name: str, folder: Folder) -> Manifest:
    with parsing(source.url, _KIND):
        index = expect(load_json(read_index_file(source)), dict, "its JSON")
    models = [part for part, it in part_classes(index).items() if not _WITHOUT_WEIGHTS.search(it)]
    if not 0 < len(models) <= _MAX_PARTS:
        raise FormatError(
            f"{source.url} names no models, or over {_MAX_PARTS}, so it is not a pipeline's "
            "model_index.json; open the weights file or its folder"
        )
    roots = _choose_files(source.url, models, folder)
    blobs = folder.open(list(roots.values()))
    for blob in blobs.values():
        blob.prefetch(0, 1)
    manifests = {}
    for part, path in roots.items():
        root = ByteRange(blobs[path])
        manifests[part] = read_manifest(sniff(root), root, path, folder.inside(part))
    shards = [f"{part}/{file}" for part, it in manifests.items() if it for file in it.files]
    return Manifest(
        [*roots.values(), *shards], partial(_assemble, source.url, index, roots, manifests)
    )


def _choose_files(url: str, models: list[str], folder: Folder) -> dict[str, str]:
    """As in diffusers, a part that lacks the variant has its plain weights, and safetensors win."""
    chosen: dict[str, str] = {}
    for variant in dict.fromkeys([folder.variant, None]):
        for names in weights_names(variant):
            paths = [f"{part}/{name}" for part in models if part not in chosen for name in names]
            found = folder.existing(paths) if paths else ()
            chosen |= {path.rpartition("/")[0]: path for path in reversed(paths) if path in found}
        if variant and not chosen:
            raise MissingFileError(
                f"no part of {url} has the variant {variant!r}; check its name, or leave it out"
            )
    if missing := [part for part in models if part not in chosen]:
        raise MissingFileError(
            f"{url} calls for the part {missing[0]!r}, whose weights are missing; if they are only "
            "there as a variant, name it, such as fp16, or else open each part's folder by itself"
        )
    return {part: chosen[part] for part in models}


def _assemble(
    url: str,
    index: dict[str, Any],
    roots: Mapping[str, str],
    manifests: Mapping[str, Manifest | None],
    blobs: Mapping[str, Blob],
) -> Contents:
    parts = {}
    for part, path in roots.items():
        if manifest := manifests[part]:
            parts[part] = manifest.assemble({it: blobs[f"{part}/{it}"] for it in manifest.files})
        else:
            parts[part] = read_headers({path: blobs[path]})[path]
    with parsing(url, _KIND):
        return Parts(parts, {"model_index": index})
