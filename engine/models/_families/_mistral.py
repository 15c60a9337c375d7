"""Mistral: Llama with a sliding window."""

from collections.abc import Sequence

from .._settings import Settings
from ._llama import Llama
from ._parts._gguf import GGUFConfig
from ._parts._layer_kinds import read_windows


class Mistral(Llama):
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        config.take({"sliding_window": "attention.sliding_window"})

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        return read_windows(config, self.layers)
