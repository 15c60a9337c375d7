"""Tiny models in the other forms that publishers give them: multimodal, FP8 and MXFP4."""

import copy
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import ALL_FAMILIES, VOCABULARY, tiny_tokenizer

_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_TOWERS = {
    "gemma3": {
        "mm_tokens_per_image": 4,
        "vision_config": _VISION
        | {"image_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "qwen3_5": {
        "vision_config": _VISION
        | {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "num_position_embeddings": 4}
    },
}


def save_multimodal(folder, family, **config):
    text = ALL_FAMILIES[family][1] | {"vocab_size": VOCABULARY, "eos_token_id": 1} | config
    settings = transformers.AutoConfig.for_model(
        family, text_config=copy.deepcopy(text), **copy.deepcopy(_TOWERS[family])
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def rewrite(folder, change=dict, *, source=None, **config):
    """`change` maps the dict of tensors to a new one. `config` goes over config.json's keys."""
    if source:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = change(load_file(folder / "model.safetensors"))
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder


def as_fp8(tensors, block, suffix):
    """Returns the tensors to store, and the values that they stand for. A block of None spans
    the matrix that way."""
    stored, values = dict(tensors), dict(tensors)
    for name, matrix in tensors.items():
        if not name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            continue
        sizes = [size or whole for size, whole in zip(block, matrix.shape, strict=True)]
        largest = torch.nn.functional.max_pool2d(matrix.abs()[None], sizes, ceil_mode=True)[0]
        scales = largest / 448
        spread = scales.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
        spread = spread[: matrix.shape[0], : matrix.shape[1]]
        stored[name] = (matrix / spread).to(torch.float8_e4m3fn)
        stored[name + suffix] = scales if any(block) else scales.reshape(())
        values[name] = stored[name].float() * spread
    return stored, values


def as_mxfp4(tensors):
    """gpt-oss's experts are replaced by blocks of a few codes each."""
    stored, random = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        codes = torch.tensor([0x1F, 0x92, 0x6B, 0xD4], dtype=torch.uint8)
        stored[f"{name}_blocks"] = codes[torch.randint(4, (*shape, 16), generator=random)]
        stored[f"{name}_scales"] = torch.randint(122, 124, shape, generator=random).byte()
    return stored
