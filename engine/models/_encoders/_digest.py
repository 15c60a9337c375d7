"""Names an encoder by its contents."""

import xxhash

from ....tensor_io.checkpoints._layout import whole
from .._families._architecture import Layout, Parameters
from .._files._folder import ModelFolder
from .._files._weights import match_weights
from ._modules import USUAL_FILES, Modules

_ENCODER_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json"),
)
_READ_BYTES = 2**24


def digest_of(folder: ModelFolder, layout: Layout, modules: Modules, parameters: Parameters) -> str:
    """Unfinished runs of `millpond embed` hold it, so it must stay as it is."""
    digest = xxhash.xxh3_128()
    for name in sorted({*_ENCODER_FILES, *USUAL_FILES, *modules.files}):
        if (data := folder.read(name)) is not None:
            digest.update(f"{name} {len(data)}\n".encode() + data)
    for _, stored in sorted(match_weights(folder, layout).items()):
        for blob, start, stop in stored.entry.spans(whole(stored.entry.spec.shape)):
            for at in range(start, stop, _READ_BYTES):
                digest.update(blob.read(at, min(at + _READ_BYTES, stop)))
    for name, adapter in sorted(parameters.adapters.items()):
        digest.update(f"{name} {adapter.scale}\n".encode())
        digest.update(adapter.down.numpy().tobytes() + adapter.up.numpy().tobytes())
    return digest.hexdigest()
