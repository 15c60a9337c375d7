"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window in the later layers."""

from collections.abc import Container, Sequence

from .._settings import Settings
from ._llama import Llama
from ._parts._layer_kinds import read_windows


class Qwen2(Llama):
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}
    gguf_interleaves = False

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        super().__init__(config, stored)
        self.qkv_bias, self.output_bias, self.mlp_bias = True, False, False

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        return read_later_windows(config, self.layers)


def read_later_windows(config: Settings, layers: int) -> Sequence[int | None]:
    if not config.switch("use_sliding_window"):
        return [None] * layers
    first = config.count("max_window_layers", 28, least=0)
    return read_windows(config, layers, lambda layer: layer >= first)
