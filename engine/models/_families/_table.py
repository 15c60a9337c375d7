"""Every family, by the names that config.json and GGUF files give it."""

from collections.abc import Container

from ....tensor_io.checkpoints._loading import Checkpoint
from .._settings import Settings
from ._architecture import Architecture
from ._gemma3 import Gemma3, MultimodalGemma3
from ._gpt2 import GPT2
from ._gpt_oss import GptOss
from ._granite_moe import GraniteMoe
from ._llama import Llama
from ._mistral import Mistral
from ._mixtral import Mixtral
from ._parts._gguf import GGUFConfig
from ._phi3 import Phi3
from ._qwen2 import Qwen2
from ._qwen3 import Qwen3
from ._qwen3_5 import Qwen35
from ._qwen3_moe import Qwen3Moe
from ._smollm3 import SmolLM3

_FAMILIES: dict[str, type[Llama] | type[GPT2]] = {
    "gemma3": MultimodalGemma3,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "gpt_oss": GptOss,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}
_TEXT_HALVES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
_GGUF_ARCHITECTURES = {
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granitemoe",
    "llama": "mistral",  # which is Llama if the file has no window, or Mixtral if it has experts
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
}
_ONLY_DECODERS = "only models that predict the next token run"


def read_architecture(config: Settings, stored: Container[str] = ()) -> Architecture:
    """`stored` has the checkpoint's names, from which a family tells how its tensors are joined."""
    if config.get("model_type") in ("bert", "distilbert", "mpnet", "roberta", "xlm-roberta"):
        raise config.unsupported("model_type", "use load_encoder or millpond embed for an encoder")
    name = config.choice("model_type", _FAMILIES)
    family, classes = _FAMILIES[name], config.get("architectures") or ["Model"]
    endings = "CausalLM", "Model", "ConditionalGeneration"
    if not isinstance(classes, list) or not str(classes[0]).endswith(endings):
        raise config.unsupported("architectures", _ONLY_DECODERS)
    if name in _TEXT_HALVES:
        config = _text_half(config, _TEXT_HALVES[name])
    if not config.switch("is_causal", True):
        raise config.unsupported("is_causal", _ONLY_DECODERS)
    config.refuse("use_bidirectional_attention", _ONLY_DECODERS)
    config.refuse("per_layer_config", "all layers must have the same sizes")
    config.refuse("attn_logit_softcapping", "attention's scores cannot be capped")
    if not issubclass(family, Gemma3):
        config.refuse("final_logit_softcapping", "only Gemma's logits can be capped")
    if isinstance(config, GGUFConfig):
        architecture = family(config, stored)
        config.refuse_the_rest()
        return architecture
    defaults = family.defaults if issubclass(family, Llama) else {}
    return family(Settings({**defaults, **config.values}, config.source), stored)


def read_gguf_config(checkpoint: Checkpoint, url: str) -> GGUFConfig:
    keys = Settings(checkpoint.metadata, url)
    architecture = keys.choice("general.architecture", _GGUF_ARCHITECTURES)
    has_experts = architecture == "llama" and keys.get("llama.expert_count")
    config = GGUFConfig(checkpoint, url, architecture)
    name = "mixtral" if has_experts else _GGUF_ARCHITECTURES[architecture]
    config.values["model_type"] = name
    family = _FAMILIES[name]
    assert issubclass(family, Llama)
    family.read_gguf(config)
    return config


def _text_half(config: Settings, model_type: str) -> Settings:
    text = config.table("text_config")
    text.choice("model_type", [model_type], model_type)
    if config.switch("tie_word_embeddings"):
        return Settings({**text.values, "tie_word_embeddings": True}, text.source)
    return text
