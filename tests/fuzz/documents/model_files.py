"""The files beside a tiny model's weights, its adapter's, and a training state."""

import functools
import json

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from millpond.engine.models import finetune, load_model

from .damage import document, scratch

WIDTH = 8
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), WIDTH),
    **dict.fromkeys(("num_hidden_layers", "num_key_value_heads", "num_attention_heads"), 1),
    "head_dim": WIDTH,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "tie_word_embeddings": True,
    "eos_token_id": [1],
}
_ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_WINDOW = {"model_type": "mistral", "sliding_window": 2, "layer_types": ["sliding_attention"]}
ADAPTER = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": False, "bias": "none"}
_FLAGS = {"add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_ADDED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
TOKENIZER = {
    "added_tokens": [{"id": 1, "content": "</s>", "special": True, **_ADDED}],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "b"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "b"},
        ],
    },
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": "b+"}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", **_FLAGS},
        ],
    },
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken": {"id": "a", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ],
        "pair": [],
        "special_tokens": {"a": {"id": "a", "ids": [2], "tokens": ["a"]}},
    },
    "decoder": {
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "b"}, "content": " "},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
    "model": {
        "type": "BPE",
        "unk_token": "?",
        "continuing_subword_prefix": None,
        "vocab": {"?": 0, "</s>": 1, "a": 2, "b": 3, "aa": 4},
        "merges": [["a", "a"]],
    },
}
_TEMPLATE = "{% for it in messages %}{{ it.content + eos_token }}{% endfor %}"
_TOKENIZER_CONFIG = {
    "eos_token": {"content": "</s>"},
    "chat_template": [{"name": "default", "template": _TEMPLATE}],
}


def write_model(folder, files):
    """A one-layer Llama and its adapter, with these JSON files in place of the sound ones."""
    if not folder.exists():
        folder.mkdir()
        layer = [f"self_attn.{it}_proj" for it in "qkvo"]
        layer += [f"mlp.{it}_proj" for it in ("gate", "up", "down")]
        matrices = ["embed_tokens", *(f"layers.0.{it}" for it in layer)]
        vectors = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
        shapes = dict.fromkeys(matrices, (WIDTH, WIDTH)) | dict.fromkeys(vectors, (WIDTH,))
        _save({f"model.{it}.weight": shapes[it] for it in shapes}, folder / "model.safetensors")
        stem = "base_model.model.model.layers.0.self_attn.q_proj"
        shapes = {f"{stem}.lora_A.weight": (2, WIDTH), f"{stem}.lora_B.weight": (WIDTH, 2)}
        _save(shapes, folder / "adapter_model.safetensors")
    sound = {"config": CONFIG, "generation_config": {}, "adapter_config": ADAPTER}
    sound |= {"tokenizer": TOKENIZER, "tokenizer_config": _TOKENIZER_CONFIG}
    for name, value in sound.items():
        (folder / f"{name}.json").write_text(json.dumps(files.get(name, value)))
    return folder


def _save(shapes, path):
    draw = np.random.default_rng(0).standard_normal
    save_file({name: draw(shape, np.float32) for name, shape in shapes.items()}, path)


def use_model(data):
    folder = write_model(scratch() / "model", document(data, dict))
    for budget in (None, "200MB"):
        with load_model(folder, adapter=folder, memory_budget=budget) as model:
            assert len(list(model.generate([2, 3, 4], max_tokens=2))) <= 2


def model_seeds():
    rest = {"generation_config": {"eos_token_id": 1}, "adapter_config": ADAPTER}
    configs = (CONFIG, CONFIG | {"rope_scaling": _ROPE}, CONFIG | _WINDOW)
    return [json.dumps({"config": it, **rest}).encode() for it in configs]


def use_tokenizer(data):
    files = document(
        data, lambda it: {name: it[name] for name in ("tokenizer", "tokenizer_config")}
    )
    with load_model(write_model(scratch() / "model", files)) as model:
        tokenizer = model.tokenizer
        assert isinstance(tokenizer.eos_token_id, int | None)
        "".join(tokenizer.decode_stream([*tokenizer.encode("aa b é"), 3, 7]))
        tokenizer.encode_chat([{"role": "user", "content": "a"}])


def tokenizer_seeds():
    return [json.dumps({"tokenizer": TOKENIZER, "tokenizer_config": _TOKENIZER_CONFIG}).encode()]


def train(folder, steps):
    """Gives the losses of the steps that were left to take."""
    if not (data := folder / "data.jsonl").exists():
        data.write_text('{"text": "aa b a"}\n' * 4)
    options = {"rank": 1, "alpha": 16, "batch_size": 1, "targets": "q_proj", "steps": steps}
    return finetune(folder, data=data, output=folder / "out", **options).losses


def read_state(folder):
    with safe_open(path := folder / "out" / "training_state.safetensors", "np") as file:
        return load_file(path), json.loads(file.metadata()["millpond_training"])


def write_state(folder, arrays, record):
    metadata = {"millpond_training": json.dumps(record)}
    save_file(arrays, folder / "out" / "training_state.safetensors", metadata)


@functools.cache
def _first_step():
    train(folder := write_model(scratch() / "training", {}), steps=1)
    return folder, *read_state(folder)


def use_state(data):
    folder, _, sound = _first_step()

    def build(given):
        arrays = {
            name: np.full([min(n, 99) for n in it["shape"]], it["value"], it["dtype"])
            for name, it in given["arrays"].items()
        }
        record = given["record"]
        if record["loader"].get("dataset") == "this one":  # whose version differs in each process
            record["loader"]["dataset"] = sound["loader"]["dataset"]
        write_state(folder, arrays, record)

    with np.errstate(all="ignore"):
        document(data, build)
    train(folder, steps=2)


def state_seeds():
    _, arrays, record = _first_step()
    specs = {k: {"shape": v.shape, "dtype": v.dtype.name, "value": 0.5} for k, v in arrays.items()}
    record = record | {"loader": record["loader"] | {"dataset": "this one"}}
    return [json.dumps({"arrays": specs, "record": record}).encode()]
