"""SmolLM3: some layers have no positions."""

from collections.abc import Sequence

from ..._core import Tensor
from .._settings import Settings
from ._architecture import Tokens
from ._llama import Llama
from ._parts._gguf import GGUFConfig
from ._parts._layer_kinds import read_flags, read_windows


class SmolLM3(Llama):
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        config.take({"no_rope_layers": "attention.rope_pattern"})

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        if config.get("no_rope_layers") is None:
            period = config.count("no_rope_layer_interval", 4)
            self.rotates = [(layer + 1) % period != 0 for layer in range(self.layers)]
        else:  # despite its name, it has a 1 for each layer with rope
            self.rotates = read_flags(config, "no_rope_layers", self.layers)
        if not config.switch("use_sliding_window"):
            return super()._read_windows(config)
        return read_windows(config, self.layers, lambda layer: not self.rotates[layer])

    def _rotate(self, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        return super()._rotate(tokens, layer, x) if self.rotates[layer] else x
