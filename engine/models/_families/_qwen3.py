"""Qwen3: each head of the queries and keys is normalized."""

from collections.abc import Sequence

from .._settings import Settings
from ._llama import Llama
from ._qwen2 import Qwen2, read_later_windows


class Qwen3(Llama):
    defaults = {**Qwen2.defaults, "head_dim": 128}
    gguf_interleaves = False
    norms_heads = True

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        return read_later_windows(config, self.layers)
