"""Writes converted.tar.xz: tiny models, and the files that llama.cpp's converter makes of them.

    pip install sentencepiece
    python -m tests.engine.models.families.convert FOLDER_OF_LLAMA_CPP

The converter is not a package, so the tests read what it wrote. This archive came from the source
in llama-cpp-python 0.3.38. Matrices have three values, so that it is small and Q8_0 is exact.
"""

import json
import runpy
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

ARCHIVE = Path(__file__).with_name("converted.tar.xz")
_STEP = 127 / 512
_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
_FEW = {"num_local_experts": 3}
_GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "head_dim": 8, "query_pre_attn_scalar": 8}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.25, 2.0],
    "long_factor": [1.5, 4.0, 20.0],
}
_LINEAR = {"linear_value_head_dim": 8, "linear_num_value_heads": 4}
# Gemma's converter drops the rows past the tokenizer's 310, and has no key for its layers' kinds.
SAMPLES = {  # name: the family, its config, and the converter's options
    "llama3": ("llama3", {"tie_word_embeddings": False}, []),
    "qwen2-joined": ("qwen2", {}, ["--fuse-qkv"]),
    "qwen3": ("qwen3", {}, []),
    "gemma3": ("gemma3", _GEMMA3 | {"final_logit_softcapping": 3.0, "vocab_size": 310}, []),
    "phi3": ("phi3", {"rope_parameters": _LONGROPE}, []),
    "smollm3": ("smollm3", {}, []),
    "qwen3_5": ("qwen3_5", _LINEAR, ["--no-mtp"]),
    "qwen3_5-drafting": ("qwen3_5", _LINEAR, []),
    "granitemoe": ("granitemoe", _FEW, []),
    "mixtral": ("mixtral", _FEW, ["--fuse-qkv"]),
    "qwen3_moe": ("qwen3_moe", _FEW | {"moe_intermediate_size": 32, "norm_topk_prob": True}, []),
    "gpt_oss": ("gpt_oss", _FEW | {"swiglu_limit": 7.0}, []),
}


def _coarse(tensors):
    return {
        name: (each / _STEP).round().clamp(-1, 1) * _STEP if each.ndim > 1 else each
        for name, each in tensors.items()
    }


def _with_draft_layer(tensors):
    """As Qwen3.5 is published: with one more layer, which predicts the token after the next."""
    last, norm = "model.layers.1.", tensors["model.norm.weight"]
    draft = {"mtp.layers.0." + k.removeprefix(last): v for k, v in tensors.items() if last in k}
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        draft[f"mtp.{name}.weight"] = norm
    return tensors | draft | {"mtp.fc.weight": norm.new_zeros(32, 64)}


def _save(folder, name):
    from tests.engine.models.families.forms import as_mxfp4, rewrite
    from tests.support.tiny_models import save_tiny_model

    family, config, _ = SAMPLES[name]
    rewrite(save_tiny_model(folder, family, **_SMALL | config), _coarse)
    if family == "gpt_oss":
        rewrite(folder, as_mxfp4, quantization_config={"quant_method": "mxfp4"})
    if name.endswith("-drafting"):
        rewrite(folder, _with_draft_layer, mtp_num_hidden_layers=1)
    if family == "phi3":  # or the converter looks for a SentencePiece model
        file = folder / "tokenizer_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "GPT2Tokenizer"})
        )


def main(source):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    converter = runpy.run_path(str(source / "convert_hf_to_gguf.py"))
    # It knows tokenizers by a hash of their output, and so cannot know ours, which is GPT-2's kind.
    known = mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2")
    with known, tempfile.TemporaryDirectory() as root, tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, (_, _, options) in SAMPLES.items():
            folder, file = Path(root, name), Path(root, f"{name}.gguf")
            _save(folder, name)
            sys.argv[1:] = [str(folder), "--outtype", "q8_0", "--outfile", str(file), *options]
            converter["main"]()
            for path in (folder / "config.json", folder / "model.safetensors", file):
                entry = tarfile.TarInfo(str(path.relative_to(root)))
                entry.size = path.stat().st_size
                with path.open("rb") as data:
                    archive.addfile(entry, data)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
