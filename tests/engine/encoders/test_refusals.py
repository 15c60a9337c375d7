"""What would change the answer and is not built is refused by name, as is bad input."""

import json

import numpy as np
import pytest
from sentence_transformers.sentence_transformer import modules

from millpond.engine.models import load_encoder, load_model
from tests.engine.encoders.tiny import WIDTH, edit, save_encoder

POOLING, ENCODER = "1_Pooling/config.json", "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "model_type", "llama"),
        ("config.json", "is_decoder", True),
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "auto_map", {"AutoModel": "code.Model"}),
        ("config.json", "hidden_act", "mish"),
        ("config.json", "num_attention_heads", 7),
        (POOLING, "pooling_mode", "attention"),
        (POOLING, "pooling_mode", [["mean"]]),
        (POOLING, "pooling_mode_median", True),
        ("2_Normalize/config.json", "module_input_name", "token_embeddings"),
        (ENCODER, "transformer_task", "fill-mask"),
        (ENCODER, "processing_kwargs", {"text": {"max_length": 5}}),
        (ENCODER, "tokenizer_args", {"add_prefix_space": True}),
        (ENCODER, "modality_config", {"text": {"method_output_name": "pooler_output"}}),
        (ENCODER, "max_seq_length", "long"),
        (ENCODER, "max_seq_length", 2),
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "default_prompt_name", "absent"),
        (MODEL, "prompts", {"query": 3}),
        (MODEL, "truncate_dim", 0),
    ],
    ids=str,
)
def test_an_option_is_named_with_its_file(copied, file, key, value):
    edit((folder := copied()) / file, **{key: value})
    with pytest.raises((NotImplementedError, ValueError), match=f"{key} (in|of) .*{file}"):
        load_encoder(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: [it[0], it[1] | {"type": "sentence_transformers.models.LSTM"}], "models.LSTM"),
        (lambda it: [it[0], it[1] | {"type": "custom.Pooling"}], "custom.Pooling"),
        (lambda it: [it[0], it[2], it[1]], "lists Transformer, Normalize, Pooling"),
        (lambda it: it[:1], "lists Transformer, which"),
        (lambda it: [it[0] | {"path": "0_BERT"}, it[1]], "save the model again"),
        (lambda it: [it[0], it[1] | {"path": "../other"}], "a folder beside that file"),
        (lambda it: [it[0], it[1] | {"path": "absent"}], "no absent/config.json"),
        (lambda it: it * 30, "1 to 64 modules"),
        (lambda it: it[0], "must be a list"),
    ],
)
def test_a_list_of_modules_that_cannot_run(copied, change, message):
    path = copied() / "modules.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises((NotImplementedError, ValueError, FileNotFoundError), match=message):
        load_encoder(path.parent)


def test_a_dense_module_that_cannot_run(bare, tmp_path):
    save_encoder(tmp_path, bare(), modules.Pooling(WIDTH), modules.Dense(WIDTH, 8))
    edit(tmp_path / "2_Dense/config.json", activation_function="torch.nn.modules.activation.Mish")
    with pytest.raises(NotImplementedError, match=r"activation_function in .*Mish"):
        load_encoder(tmp_path)
    edit(tmp_path / POOLING, pooling_mode=["mean", "max"])
    with pytest.raises(ValueError, match=r"no linear.weight of shape \[8,120\]"):
        load_encoder(tmp_path)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"2_Dense/model\.safetensors does not exist"):
        load_encoder(tmp_path)


def test_an_adapter_in_the_folder_is_not_passed_over(copied):
    ((folder := copied()) / "adapter_config.json").write_text("{}")
    with pytest.raises(NotImplementedError, match=r"adapter_config\.json describes an adapter"):
        load_encoder(folder)


def test_load_model_points_to_load_encoder(saved):
    with pytest.raises(NotImplementedError, match="load_encoder"):
        load_model(saved())


def test_bad_texts_and_prompts(saved):
    encoder = load_encoder(saved())
    assert encoder.embed([]).shape == (0, WIDTH)
    assert np.array_equal(encoder.embed(np.array(["sky"])), encoder.embed(("sky",)))
    with pytest.raises(TypeError, match="a list of texts"):
        encoder.embed("sky")
    with pytest.raises(TypeError, match="text 1 is NoneType"):
        encoder.embed(["sky", None])
    with pytest.raises(ValueError, match="text 0 is not valid Unicode at character 1"):
        encoder.embed(["a\ud800"])
    with pytest.raises(ValueError, match=r"no prompt named 'title' .*'query'"):
        encoder.embed(["sky"], prompt_name="title")
    with pytest.raises(ValueError, match="leave one out"):
        encoder.embed(["sky"], prompt="a", prompt_name="query")
