"""GGUF files run as their dequantized weights do in transformers, with their own tokenizer."""

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from millpond.engine._ops import ENCODINGS
from millpond.engine.models import load_model
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import VOCABULARY, assert_agrees, reference_model, save_tiny_model

PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **WHOLE_BLOCKS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def reference_with(folder, values):
    reference = reference_model(folder)
    tensors = {name: torch.tensor(each) for name, each in values.items()}
    assert not reference.load_state_dict(tensors, strict=False).unexpected_keys
    return reference


def mixed(name):
    """As llama.cpp's Q4_K_M mixes them."""
    return "Q6_K" if name.startswith("output") or "ffn_down" in name else "Q4_K"


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *ENCODINGS, mixed])
def test_each_type_gives_the_logits_of_its_dequantized_weights(wide, path, kind):
    reference = reference_with(wide, write_gguf(path, wide, kind))
    model = load_model(path)
    assert_agrees(model, reference, PROMPT, tokens=8)
    held = sum(each.numpy().nbytes for each in model._parameters.tensors.values())
    assert held < path.stat().st_size, "the weights should be multiplied as they are stored"


def test_transformers_reads_the_same_model_from_the_file(wide, path):
    write_gguf(path, wide, "Q8_0", keys={"general.name": "tiny", "llama.vocab_size": VOCABULARY})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    assert_agrees(load_model(path), reference.eval(), PROMPT, tokens=8)


@pytest.mark.parametrize("family", ["llama2", "mistral", "qwen2"])
def test_each_family(tiny, path, family):
    write_gguf(path, tiny(family), "F32")
    assert_agrees(load_model(path), reference_model(tiny(family)), PROMPT, tokens=8)


def test_the_rope_scaling_of_llama_3_is_a_tensor(tiny, path):
    reference = reference_model(tiny("llama3"))
    divisors = 5000.0 ** -(np.arange(8) / 8) / reference.model.rotary_emb.inv_freq.numpy()
    write_gguf(path, tiny("llama3"), "F32", tensors={"rope_freqs.weight": np.float32(divisors)})
    assert_agrees(load_model(path), reference, PROMPT, tokens=8)


def test_linear_rope_scaling_and_biases(tmp_path, path):
    options = {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "attention_bias": True}
    folder = save_tiny_model(tmp_path / "saved", mlp_bias=True, **options)
    write_gguf(path, folder, "F32", keys={"llama.rope.scaling.factor": 4.0})
    assert_agrees(load_model(path), reference_model(folder), PROMPT, tokens=8)


def test_an_adapter_trained_on_the_folder_fits_the_file(wide, path):
    options = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(reference_with(wide, write_gguf(path, wide, "Q8_0")), options)
    adapted.save_pretrained(path.parent / "adapter")
    model = load_model(path, adapter=path.parent / "adapter")
    assert_agrees(model, adapted.merge_and_unload(), PROMPT, tokens=8)


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", mixed])
def test_reduced_precision_stays_near_full(wide, path, kind):
    write_gguf(path, wide, kind)
    exact, model = load_model(path).logits(PROMPT), load_model(path, precision="reduced")
    rounded = model.logits(PROMPT)
    assert 0 < np.linalg.norm(rounded - exact) < 0.15 * np.linalg.norm(exact)
    tokens = list(model.generate(PROMPT[:30], 8, stop_tokens=()))
    logits = load_model(path).logits(PROMPT[:30] + tokens)[29:-1]
    assert (logits.max(-1) - logits[range(8), tokens] < 0.15 * logits.max(-1)).all()


@pytest.mark.parametrize("split", [0, 8])
def test_the_command_runs_a_file_from_a_store(tiny, origin, command, split):
    write_gguf(origin.bucket / "model.gguf", tiny(), "F32", split=split)
    name = min(each.name for each in origin.bucket.glob("*.gguf"))
    options = "--prompt", "Why is the sky blue?", "--max-tokens", 8
    assert command("run", origin.http(name), *options) == command("run", tiny(), *options)


@pytest.fixture(scope="module")
def tokenizers(tiny, tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("gguf") / "model.gguf", tiny(), "F32")
    return load_model(path).tokenizer, transformers.AutoTokenizer.from_pretrained(tiny())


@given(st.text(max_size=20))
@example("Why is  the sky\r\nblue?</s> 空's 1234")
def test_byte_level_text_is_encoded_as_by_the_folder(tokenizers, text):
    (ours, reference), chat = tokenizers, [{"role": "user", "content": text}]
    ids = reference(text)["input_ids"]
    assert ours.encode(text) == ids
    assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    expected = reference.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(chat) == expected


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tiny, path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0}
    tokens = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * 259 + list(pieces.values()),
        "token_type": [3, 3, 2] + [6] * 256 + [1] * len(pieces),
        "unknown_token_id": 2,
        **dict.fromkeys(("merges", "pre", "add_bos_token")),
    }
    write_gguf(path, tiny(), "F32", keys={f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    tokenizer = load_model(path).tokenizer
    ids = tokenizer.encode("abc cab é")
    expected = ["<s>", "▁a", "bc", "▁", "c", "ab", "▁", "<0xC3>", "<0xA9>"]
    assert [tokens[each] for each in ids] == expected
    assert tokenizer.decode(ids) == "".join(tokenizer.decode_stream(ids)) == "abc cab é"


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count in .* is missing"),
        ({"llama.block_count": None}, {}, "llama.block_count in .* is missing"),
        ({"llama.block_count": 3}, {}, "no tensor blk.2.attn_norm.weight"),
        ({"llama.feed_forward_length": 99}, {}, "ffn_gate.weight .* its header calls for"),
        ({"llama.rope.scaling.type": "xpos"}, {}, "'xpos', which is not supported"),
        ({"llama.rope.dimension_count": 4}, {}, "must be the heads' size, 10"),
        ({}, {"token_embd.weight": None}, "no tensor token_embd.weight"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(10, "f")}, "holds blk.0.attn_q_norm.weight"),
        ({}, {"rope_freqs.weight": np.zeros(5, "f")}, "must be 5 positive numbers"),
        ({"tokenizer.ggml.model": "bert"}, {}, "'bert', which is not supported"),
        ({"tokenizer.ggml.pre": "gemma4"}, {}, "'gemma4', which is not supported"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "pairs of tokens that make a token"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "a value for each of"),
        ({"tokenizer.ggml.bos_token_id": 9999}, {}, "bos_token_id in .* is 9999"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny, path, keys, tensors, message):
    write_gguf(path, tiny(), "F32", keys=keys, tensors=tensors)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        load_model(path).tokenizer.encode("sky")


def test_another_quantization_is_refused_with_those_that_run(wide, path):
    write_gguf(path, wide, "TQ2_0")
    with pytest.raises(NotImplementedError, match=r"is TQ2_0, which is not supported.* Q8_0"):
        load_model(path)
