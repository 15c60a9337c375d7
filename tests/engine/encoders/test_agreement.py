"""Encoders give what sentence-transformers gives."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sentence_transformers.sentence_transformer import modules

from millpond.engine.models import load_encoder
from tests.engine.encoders.tiny import (
    FAMILIES,
    TEXTS,
    WIDTH,
    assert_close,
    edit,
    expected,
    perturb,
    save_bare_encoder,
    save_encoder,
)

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def assert_agrees(folder, **options):
    with load_encoder(folder) as encoder:
        found = encoder.embed(TEXTS, **options)
        assert found.shape == (len(TEXTS), encoder.width)
    assert_close(found, expected(folder, **options))
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(saved, family):
    assert_agrees(saved(family))


@pytest.mark.parametrize(
    ("family", "dtype"), [("bert", "bfloat16"), ("distilbert", "float16"), ("roberta", "float32")]
)
def test_a_folder_from_transformers_is_the_mean_of_its_tokens(tmp_path, family, dtype):
    assert_agrees(save_bare_encoder(tmp_path, family, head="AutoModelForMaskedLM", dtype=dtype))


def test_tensorflows_names_for_norms(copied):
    folder = copied()
    wanted, weights = expected(folder), load_file(folder / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
        for name, array in weights.items()
    }
    save_file(old | {"embeddings.position_ids": np.arange(210)[None]}, folder / "model.safetensors")
    assert_close(load_encoder(folder).embed(TEXTS), wanted)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_way_of_pooling_with_prompts(bare, tmp_path, include_prompt):
    pooling = modules.Pooling(WIDTH, MODES[::-1], include_prompt=include_prompt)
    prompts = {"query": "why: ", "document": "the sun is "}
    folder = save_encoder(tmp_path, bare(), pooling, prompts=prompts, default_prompt_name="query")
    choices = [{}, {"prompt_name": "document"}, {"prompt": "red "}, {"prompt": ""}]
    assert len({assert_agrees(folder, **choice).tobytes() for choice in choices}) == 4
    assert load_encoder(folder).prompts == prompts


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_modules_after_pooling_from_a_store(bare, origin, safe_serialization):
    later = [
        modules.Dense(WIDTH, 40),
        modules.Dropout(0.5),
        modules.Dense(40, 40, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(40),
        modules.Dense(40, 24, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    folder = origin.bucket / "model"
    save_encoder(folder, bare(), modules.Pooling(WIDTH, "cls"), *later, truncate_dim=20)
    for path in [] if safe_serialization else folder.glob("*/model.safetensors"):
        state = {name: torch.tensor(array) for name, array in load_file(path).items()}
        torch.save(state, path.with_name("pytorch_model.bin"))
        path.unlink()
    wanted = expected(folder)
    for url in (origin.s3("model"), origin.http("model"), origin.s3("model/model.safetensors")):
        assert_close(load_encoder(url).embed(TEXTS), wanted)
    origin.reset()
    load_encoder(origin.s3("model")).embed(TEXTS)
    assert not origin.requests()


def test_files_as_older_releases_wrote_them(copied):
    folder = copied("roberta")
    listed = json.loads((folder / "modules.json").read_text())
    for module in listed:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False}
    pooling |= {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").unlink()
    (folder / "sentence_roberta_config.json").write_text(
        json.dumps({"max_seq_length": 17, "do_lower_case": True})
    )
    (folder / "config_sentence_transformers.json").unlink()
    shutil.rmtree(folder / "2_Normalize")
    assert_agrees(folder)
    assert load_encoder(folder).max_tokens == 17


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False}),
        ("mpnet", {"tokenize_chinese_chars": False}),
        ("bert", {"model_max_length": 1e30}),
        ("bert", {"truncation_side": "left", "model_max_length": 14}),
        ("roberta", {"add_prefix_space": True}),
        ("xlm-roberta", {"add_prefix_space": False}),
    ],
    ids=str,
)
def test_the_tokenizers_options_are_obeyed(saved, copied, family, changes):
    edit((folder := copied(family)) / "tokenizer_config.json", **changes)
    assert (assert_agrees(folder) != load_encoder(saved(family)).embed(TEXTS)).any()


def test_a_limit_beyond_the_positions_is_lowered(copied):
    edit((folder := copied("roberta")) / "tokenizer_config.json", model_max_length=208)
    wanted = expected(folder)
    edit(folder / "sentence_bert_config.json", max_seq_length=512)
    assert_close(load_encoder(folder).embed(TEXTS), wanted)


def test_words_after_a_long_blank_still_count(saved):
    texts = [" " * 100_000 + "blue sky", "sun" + " " * 3000 + "red " * 500]
    assert_close(load_encoder(saved()).embed(texts), expected(saved(), texts))


@pytest.mark.parametrize("budget", [None, "130kB"])
def test_an_adapter_from_peft(saved, copied, tmp_path, budget):
    import peft
    import transformers

    folder = copied()
    options = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["query", "output.dense"])
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(folder), options)
    perturb(torch.nn.ParameterList(it for it in model.parameters() if it.requires_grad))
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(folder)
    encoder = load_encoder(saved(), adapter=tmp_path / "adapter", memory_budget=budget)
    assert_close(encoder.embed(TEXTS), expected(folder))


def test_weights_that_are_streamed_within_a_budget(saved, origin):
    shutil.copytree(saved("mpnet"), origin.bucket / "model")
    encoder = load_encoder(origin.s3("model"), memory_budget="130kB")
    assert_close(encoder.embed(TEXTS), expected(saved("mpnet")))
    with pytest.raises(ValueError, match="the smallest that works is"):
        load_encoder(origin.s3("model"), memory_budget="10kB")


@pytest.mark.parametrize("precision", ["full", "reduced"])
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_a_vector_does_not_depend_on_its_neighbours(saved, family, precision):
    encoder = load_encoder(saved(family), precision=precision)
    alone = np.concatenate([encoder.embed([text]) for text in TEXTS])
    picks = np.random.default_rng(0).choice(len(TEXTS), 1100, p=[0.19] * 5 + [0.03, 0.01, 0.01])
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda some: encoder.embed(TEXTS[it] for it in some), [picks, picks[:9]])
    assert np.array_equal(np.concatenate(list(found)), alone[[*picks, *picks[:9]]])


def test_reduced_precision_stays_close(saved):
    found = load_encoder(saved(), precision="reduced").embed(TEXTS)
    assert np.vecdot(found, expected(saved())).min() > 0.995


@pytest.mark.hub
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_real_models(name):
    texts = [*TEXTS[:6], "The mill by the pond turns slowly. " * 80 * ("Mini" in name)]
    url, wanted = (
        f"hf://sentence-transformers/{name}",
        expected(f"sentence-transformers/{name}", texts),
    )
    assert_close(load_encoder(url).embed(texts), wanted)
    if "Mini" in name:
        assert np.vecdot(load_encoder(url, precision="reduced").embed(texts), wanted).min() > 0.99
