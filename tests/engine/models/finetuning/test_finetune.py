"""Fine-tuning follows torch, resumes exactly, and writes what PEFT and transformers read."""

import functools
import os
import subprocess
import sys
import tarfile
import time
from unittest import mock

import numpy as np
import peft
import pyarrow.parquet
import pytest
import torch
import transformers

from millpond.engine.models import load_model
from millpond.engine.models._files._adapters import base_model_name
from millpond.engine.models._finetune import _microbatches, _trainer
from millpond.engine.models._finetune._examples import IGNORED, Batch
from millpond.engine.models._finetune._recipe import Recipe
from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.engine.models.finetuning.records import turn, write_records
from tests.fuzz.documents import model_files
from tests.support.tiny_models import reference_model

IDS = [0, 40, 50, 60, 70]


def assert_follows_torch(
    model, reference, recipe, batches, *, tolerance, recomputes=False, eps=1e-8
):
    with mock.patch.object(_trainer, "AdamW", functools.partial(_trainer.AdamW, eps=eps)):
        trainer = _trainer.Trainer(model, recipe, total_steps=len(batches), recomputes=recomputes)
    if not recipe.full:
        transposed = reference.config.model_type == "gpt2"
        config = peft.LoraConfig(
            r=recipe.rank,
            lora_alpha=recipe.alpha,
            target_modules=list(recipe.targets) or "all-linear",
            fan_in_fan_out=transposed,
        )
        reference = peft.get_peft_model(reference, config).eval()
        start = {name: torch.tensor(value.numpy()) for name, value in trainer.trained.items()}
        assert start.keys() == peft.get_peft_model_state_dict(reference).keys()
        peft.set_peft_model_state_dict(reference, start)
    trained = [each for each in reference.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, recipe.learning_rate, eps=eps, weight_decay=recipe.weight_decay
    )
    schedule = transformers.get_scheduler(
        recipe.schedule, optimizer, recipe.warmup_steps, num_training_steps=len(batches)
    )
    expected = []
    for ids, labels in batches:
        logits = reference(torch.tensor(ids)).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), torch.tensor(labels).flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, recipe.max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    losses = [trainer.step(batch) for batch in batches]
    print(f"largest difference in loss: {np.abs(np.subtract(losses, expected)).max():.2g}")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=tolerance)
    assert expected[-2] < expected[0] - 0.1, "too little was learned to tell"


def two_batches_five_times(ids):
    labels = ids[..., 1:].copy()
    labels[:, 0, :5] = IGNORED
    return [Batch(*pair) for pair in zip(ids[..., :-1].copy(), labels, strict=True)] * 5


BATCHES = two_batches_five_times(np.random.default_rng(0).integers(320, size=(2, 3, 60)))
# With the usual eps, a gradient that is within rounding of 0 takes a large step either way.
CLOSELY = {"tolerance": 1e-5, "eps": 1e-5}


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["gpt2", "llama3", "mistral", "qwen2"])
def test_ten_steps_follow_torch(tiny, family, full):
    recipe = Recipe(full=full, learning_rate=3e-3, weight_decay=0.1)
    model, reference = load_model(tiny(family)), reference_model(tiny(family))
    assert_follows_torch(model, reference, recipe, BATCHES, **CLOSELY)


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_recomputing_and_a_schedule_follow_torch_too(tiny, monkeypatch, full):
    monkeypatch.setattr(_microbatches, "LOGITS_AT_ONCE", 20_000)
    recipe = Recipe(full=full, learning_rate=1e-2, schedule="cosine", warmup_steps=2)
    model, reference = load_model(tiny()), reference_model(tiny())
    assert_follows_torch(model, reference, recipe, BATCHES, recomputes=True, **CLOSELY)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repository", "recipe"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", Recipe(learning_rate=5e-4)),
        pytest.param(
            "distilbert/distilgpt2",
            Recipe(full=True, learning_rate=5e-5),
            marks=pytest.mark.lengthy,
        ),
    ],
    ids=["lora", "full"],
)
def test_ten_steps_on_published_models_follow_torch(repository, recipe):
    model = load_model(f"hf://{repository}")
    ids = np.reshape(model.tokenizer.encode(np.einsum.__doc__)[:260], (2, 2, 65))
    batches = two_batches_five_times(ids)
    assert_follows_torch(model, reference_model(repository), recipe, batches, tolerance=1e-3)


def assert_same_logits(model, reference):
    with torch.no_grad():
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(model.logits(IDS), expected, atol=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("family", "targets"), [("gpt2", ""), ("llama", "q_proj, mlp.up_proj")])
def test_an_adapter_loads_in_peft_and_in_run(tiny, finetune, command, tmp_path, family, targets):
    base, adapter = tiny(family), tmp_path / "out"
    options = "--steps", 60, "--learning-rate", 0.02, "--targets", targets
    losses = finetune(*options, model=base)["losses"]
    assert losses[-1] < losses[0] / 2
    reference = peft.PeftModel.from_pretrained(reference_model(base), adapter)
    assert_same_logits(load_model(base, adapter=adapter), reference)
    arguments = "run", base, "--prompt", "sky?", "--max-tokens", 2
    assert command(*arguments) != command(*arguments, "--adapter", adapter) == "blue\n"


def peft_adapter(base, folder, **options):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, **options)
    reference = peft.get_peft_model(reference_model(base), config)
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "layers_to_transform": [1]}])
def test_an_adapter_from_peft_runs(tiny, tmp_path, options):
    reference = peft_adapter(tiny(), tmp_path, **options)
    assert_same_logits(load_model(tiny(), adapter=tmp_path), reference)


def test_an_adapter_that_cannot_be_applied_whole_is_refused(tiny, tmp_path):
    peft_adapter(tiny(), tmp_path)
    for other in ("gpt2", "llama2"):
        with pytest.raises(ValueError, match="the model that it was trained on"):
            load_model(tiny(other), adapter=tmp_path)
    peft_adapter(tiny(), tmp_path, use_dora=True)
    with pytest.raises(NotImplementedError, match="use_dora"):
        load_model(tiny(), adapter=tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_fully_trained_model_loads_in_transformers_and_in_run(
    tiny, finetune, command, tmp_path, family
):
    finetune("--full", "--epochs", 6, "--learning-rate", 0.01, model=tiny(family))
    assert_same_logits(load_model(tmp_path / "out"), reference_model(tmp_path / "out"))
    assert command("run", tmp_path / "out", "--prompt", "sky?", "--max-tokens", 2) == "blue\n"


def test_the_output_may_be_any_writable_url(tiny, finetune, tmp_path):
    url = f"memory://{tmp_path.name}/adapter"
    finetune("--steps", 2, output=url)
    assert finetune("--steps", 3, output=url)["resumed_from"] == 2
    assert (load_model(tiny(), adapter=url).logits(IDS) != load_model(tiny()).logits(IDS)).any()


def weights_in(folder):
    (file,) = folder.glob("*model.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("options", [[], ["--full"]], ids=["lora", "full"])
@pytest.mark.parametrize("stop", [2, 3], ids=["within an epoch", "at its end"])
def test_a_run_can_be_extended_exactly(finetune, tmp_path, options, stop):
    whole = finetune("--steps", 7, *options, output=tmp_path / "whole")
    first, rest = (finetune("--steps", steps, *options) for steps in (stop, 7))
    assert rest["resumed_from"] == stop
    assert first["losses"] + rest["losses"] == whole["losses"]
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "whole")


def test_a_killed_run_resumes_exactly(tiny, chats, finetune, tmp_path):
    options = ["--steps", "40", "--save-every", "2", "--schedule", "linear"]
    places = [tiny(), "--data", chats, "--output", tmp_path / "out"]
    command = [sys.executable, "-m", "millpond.cli", "finetune", *places, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 5/40  loss ") for line in process.stdout)
        time.sleep(0.005)
        process.kill()
    resumed, whole = finetune(*options), finetune(*options, output=tmp_path / "whole")
    assert 4 <= resumed["resumed_from"] < 40
    assert resumed["losses"] == whole["losses"][resumed["resumed_from"] :]
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "whole")


def test_a_run_killed_between_its_state_and_its_result_makes_the_result_again(finetune, tmp_path):
    finetune()
    expected = weights_in(tmp_path / "out")
    (tmp_path / "out" / "adapter_model.safetensors").unlink()
    draft = tmp_path / "out" / ".adapter_model.safetensors.0123456789ab.tmp"
    notes = tmp_path / "out" / ".notes.0123456789ab.tmp"
    draft.touch()
    notes.touch()
    assert finetune()["losses"] == []
    assert (draft.exists(), notes.exists()) == (False, True)
    assert weights_in(tmp_path / "out") == expected


def test_a_different_run_never_overwrites_a_saved_one(tiny, finetune, tmp_path):
    finetune("--steps", 1)
    before = weights_in(tmp_path / "out")
    with pytest.raises(ValueError, match="began with --batch-size 4, not 2"):
        finetune("--batch-size", 2)
    with pytest.raises(ValueError, match="began from other weights"):
        finetune(model=tiny("qwen2"))
    with pytest.raises(ValueError, match="resume with the same --data"):
        finetune("--steps", 2, data=write_records(tmp_path / "other.jsonl", [{"text": "sky"}]))
    with pytest.raises(FileExistsError, match="no run to resume"):
        finetune("--full", output=tiny())
    assert weights_in(tmp_path / "out") == before


def test_a_state_from_a_newer_version_is_refused(finetune, tmp_path):
    metadata = {"millpond_training": {"version": 3}}
    save_checkpoint(tmp_path / "out" / "training_state.safetensors", {}, metadata=metadata)
    with pytest.raises(ValueError, match="newer millpond"):
        finetune()


def test_a_run_that_diverges_stops_and_saves_no_nan(finetune, tmp_path):
    with pytest.raises(ValueError, match="lower --learning-rate"):
        finetune("--steps", 20, "--learning-rate", 1e30, "--save-every", 1)
    adapter = open_checkpoint(tmp_path / "out" / "adapter_model.safetensors")
    assert all(np.isfinite(array).all() for array in adapter.values())


def test_text_gives_the_same_loss_from_any_format(finetune, tmp_path):
    texts = ["the sky", "is blue", "and the sun is red"]
    pyarrow.parquet.write_table(pyarrow.table({"words": texts}), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "b.tar", "w") as archive:
        for index, text in enumerate(texts):
            (tmp_path / "sample").write_text(text)
            archive.add(tmp_path / "sample", f"{index}.txt")
    write_records(tmp_path / "c.log", [{"text": text} for text in texts])
    losses = [
        finetune("--no-shuffle", *options, data=tmp_path / name, output=tmp_path / name[0])[
            "losses"
        ]
        for name, *options in (
            ["a.parquet", "--field", "words"],
            ["b.tar"],
            ["c.log", "--format", "jsonl"],
        )
    ]
    assert losses[0] == losses[1] == losses[2]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"body": "sky"}, [], "no messages, text, .* only body; .* with --field"),
        ({"text": 7}, [], "has 7 where text belongs"),
        ({"messages": [{"from": "human"}]}, [], 'a "role" and "content"'),
        ({"messages": [turn("user", "sky")]}, [], "anything to learn"),
        ({"text": "sky"}, ["--targets", "qproj"], "this model has q_proj, k_proj"),
        ({"text": "sky"}, ["--rank", 0], "--rank is 0"),
        ({"text": "sky"}, ["--full", "--rank", 4], "--full trains none"),
        ({"text": "sky"}, ["--steps", 1, "--epochs", 1], "give one"),
        ({"text": "sky"}, ["--learning-rate", "nan"], "--learning-rate is nan"),
        ({"text": "sky"}, ["--hold-out", 1], "--hold-out leaves none of the 1 records"),
        ({"text": "sky"}, ["--hold-out", 1.5], "a number of records, or a share"),
        ({"text": "sky"}, ["--validate-every", 1], "needs --validation or --hold-out"),
        ({"text": "sky"}, ["--adapter", "a", "--rank", 2], "--adapter brings its own"),
        ({"text": "sky"}, ["--template-option", "a=1"], "makes no use of a"),
        ({"input_ids": [1, 999]}, [], "a token that the model does not have"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, [], "unshifted"),
        ({"messages": [turn("user", [{"type": "image"}])]}, [], "only text can be learned"),
        ({"text": "sky"}, ["--schedule", "steep"], "constant, linear, cosine"),
    ],
)
def test_bad_records_and_options_are_named(finetune, tmp_path, record, options, message):
    with pytest.raises(ValueError, match=message):
        finetune(*options, data=write_records(tmp_path / "data.jsonl", [record]))
    assert not os.path.exists(tmp_path / "out" / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("hf://owner/model", "owner/model"),
        ("hf://owner/model@0123abc", "owner/model"),
        ("hf://owner/model@0123abc/draft", "hf://owner/model@0123abc/draft"),
        ("s3://bucket/model@2", "s3://bucket/model@2"),
    ],
)
def test_an_adapter_names_a_hub_repository_only_if_its_model_is_all_of_one(url, name):
    assert base_model_name(url) == name


@pytest.mark.parametrize(
    ("group", "damage"),
    [
        ("value", lambda it: it > 0),
        ("mean", lambda it: it * np.nan),
        ("variance", lambda it: it - 1),
    ],
    ids=["another dtype", "not numbers", "a negative variance"],
)
def test_an_impossible_training_state_is_refused(tmp_path, group, damage):
    model_files.train(folder := model_files.write_model(tmp_path / "model", {}), steps=1)
    arrays, record = model_files.read_state(folder)
    arrays |= {name: damage(it) for name, it in arrays.items() if name.startswith(group)}
    model_files.write_state(folder, arrays, record)
    with pytest.raises(ValueError, match=f"is damaged \\({group}/"):
        model_files.train(folder, steps=2)


def test_a_config_of_countless_layers_is_refused_before_an_adapter_is_fitted_to_them(tmp_path):
    config = model_files.CONFIG | {"num_hidden_layers": 4096}
    folder = model_files.write_model(tmp_path / "model", {"config": config})
    with pytest.raises(ValueError, match=r"no tensor model\.layers\.1\."):
        load_model(folder, adapter=folder)
