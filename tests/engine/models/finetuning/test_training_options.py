"""Validation, the log, accumulation, packing, precision, and starting and merging adapters."""

import io
import json
import re
import tracemalloc

import numpy as np
import peft
import pytest
import torch
import transformers

from millpond.engine.models import finetune, load_model, merge_adapter
from millpond.engine.models._finetune import _loss
from millpond.engine.models._finetune._examples import IGNORED, Batch
from millpond.engine.models._finetune._loss import Pass
from millpond.engine.models._finetune._recipe import Recipe
from millpond.engine.models._finetune._trainer import Trainer
from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.engine.models.families.forms import save_multimodal
from tests.engine.models.finetuning.records import write_records
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import (
    DENSE_FAMILIES,
    EXPERT_FAMILIES,
    assert_agrees,
    reference_model,
    save_tiny_model,
)
from tests.support.web import Hub, Site, running

IDS = [0, 40, 50, 60, 70]
TEXTS = [f"the sky {'is blue ' * (n % 5)}{n}" for n in range(12)]


@pytest.fixture
def train(tiny, tmp_path):
    texts = write_records(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])

    def run(output="out", model=None, **options):
        options = {"data": texts, "learning_rate": 0.01} | options
        return finetune(model or tiny(), output=tmp_path / output, **options)

    return run


def mean_loss(reference, folder, texts):
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    for text in texts:
        ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
        total += reference(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return total / count


def log_in(folder):
    return [json.loads(line) for line in (folder / "training_log.jsonl").read_text().splitlines()]


def test_validation_gives_the_loss_of_transformers_and_changes_nothing(tiny, train, tmp_path):
    texts = ["the sun", "the red light of the sun", "air"]
    held = write_records(tmp_path / "held.jsonl", [{"text": text} for text in texts])
    result = train(validation=held, steps=5, validate_every=2, batch_size=2)
    assert result.losses == train("plain", steps=5, batch_size=2).losses
    assert list(result.validation_losses) == [0, 2, 4, 5]
    before = mean_loss(reference_model(tiny()), tiny(), texts)
    adapted = peft.PeftModel.from_pretrained(reference_model(tiny()), tmp_path / "out")
    expected = [before, mean_loss(adapted, tiny(), texts)]
    assert [result.validation_losses[it] for it in (0, 5)] == pytest.approx(expected, abs=1e-4)


def test_a_record_is_held_out_or_trained_on_but_never_both(tiny, train, tmp_path):
    result = train(hold_out=0.1, batch_size=12)
    reference = reference_model(tiny())
    each = [mean_loss(reference, tiny(), [text]) for text in TEXTS]
    held = int(np.argmin(np.abs(np.subtract(each, result.validation_losses[0]))))
    assert each[held] == pytest.approx(result.validation_losses[0], abs=1e-4)
    rest = mean_loss(reference, tiny(), TEXTS[:held] + TEXTS[held + 1 :])
    assert result.losses == pytest.approx([rest], abs=1e-4)


def test_a_folder_gives_its_splits(train, tmp_path):
    (folder := tmp_path / "data").mkdir()
    files = [write_records(folder / f"{it}.jsonl", [{"text": it}]) for it in ("train", "test")]
    named = train("named", data=folder, validation_split="test")
    apart = train(data=files[0], validation=files[1])
    assert (named.losses, named.validation_losses) == (apart.losses, apart.validation_losses)


def test_the_log_has_each_step_once_after_an_interruption(train, tmp_path):
    def interrupt(report):
        if report.step == 5:
            raise KeyboardInterrupt

    options = {"steps": 6, "save_every": 2, "hold_out": 2, "schedule": "linear", "warmup_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        train(on_step=interrupt, **options)
    with (tmp_path / "out" / "training_log.jsonl").open(
        "a"
    ) as log:  # as if killed before the state
        log.write('{"step": 5}\n')
    assert train(**options).resumed_from == 4
    whole, log = train("whole", **options), log_in(tmp_path / "out")
    assert [it["loss"] for it in log] == [None, *whole.losses]
    validated = {it["step"]: it["validation_loss"] for it in log if it["validation_loss"]}
    assert validated == whole.validation_losses
    rates = [0, 0.005, 0.01, 0.0075, 0.005, 0.0025]
    assert [it["learning_rate"] for it in log[1:]] == pytest.approx(rates)
    assert all(it["gradient_norm"] > 0 and it["tokens_per_second"] > 0 for it in log[1:])


def test_accumulating_equals_a_larger_batch_in_smaller_passes(train, monkeypatch):
    expected, rows, add = train("large", batch_size=6, steps=4).losses, [], Pass.add_gradients
    monkeypatch.setattr(Pass, "add_gradients", lambda *it: rows.append(len(it[1].ids)) or add(*it))
    assert train(batch_size=2, accumulate=3, steps=4).losses == pytest.approx(expected, abs=1e-4)
    assert rows == [2] * 12


def test_packing_learns_every_token_once_in_fewer_steps_and_resumes(tiny, train, tmp_path):
    options = {"pack": True, "batch_size": 2, "max_length": 20}
    whole = train("whole", epochs=2, **options)
    tokens = [it["tokens"] for it in log_in(tmp_path / "whole")]
    assert sum(tokens) == 2 * sum(len(load_model(tiny()).tokenizer.encode(it)) for it in TEXTS)
    assert max(tokens) <= 40
    assert whole.steps < 12
    parts = [train(steps=steps, **options).losses for steps in range(1, whole.steps + 1)]
    assert [loss for (loss,) in parts] == whole.losses


@pytest.mark.parametrize("family", ["gpt2", *DENSE_FAMILIES, *EXPERT_FAMILIES])
def test_joined_records_do_not_see_each_other_in_any_family(tiny, train, tmp_path, family):
    """PEFT gets each sequence alone, with an adapter that training wrote."""
    train(model=tiny(family), steps=2, learning_rate=0.03)
    base = reference_model(tiny(family))
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "out", is_trainable=True).eval()
    lengths = [30, 3, 1, 30, 70]
    ids, labels = np.random.default_rng(0).integers(320, size=(2, 5, 70))
    labels[np.arange(70) >= np.array(lengths)[:, None]] = IGNORED
    expected = 0
    for row, length in enumerate(lengths):
        logits = reference(torch.tensor(ids[row : row + 1, :length]), use_cache=False).logits[0]
        wanted = torch.tensor(labels[row, :length])
        expected += torch.nn.functional.cross_entropy(logits, wanted, reduction="sum") / sum(
            lengths
        )
    expected.backward()
    wanted = {k: v.grad for k, v in reference.named_parameters() if v.requires_grad}
    model = load_model(tiny(family), adapter=tmp_path / "out")
    for recomputes in (False, True) if family in ("qwen3_5", "mixtral") else (False,):
        trainer = Trainer(model, Recipe(pack=True), total_steps=1, recomputes=recomputes)
        loss, gradients = trainer.loss_and_gradients(Batch(ids, labels))
        assert loss == pytest.approx(expected.item(), abs=1e-4)
        assert len(gradients) == len(wanted)
        for name, gradient in gradients.items():
            theirs = wanted[name.replace(".weight", ".default.weight")].numpy()
            np.testing.assert_allclose(gradient.numpy(), theirs, atol=2e-3 * abs(theirs).max())


def test_reduced_precision_stays_near_full(train, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = save_tiny_model(tmp_path / "model", dtype="bfloat16", **sizes)
    options = {"model": model, "steps": 5, "batch_size": 12, "learning_rate": 1e-3}
    full, reduced = (train(it, precision=it, **options).losses for it in ("full", "reduced"))
    assert reduced == pytest.approx(full, rel=0.02)
    assert full[-1] < full[0] * 0.9


@pytest.mark.parametrize(("precision", "share"), [("full", 0.7), ("reduced", 0.55)])
def test_a_step_does_not_hold_what_is_quick_to_make_again(tmp_path, monkeypatch, precision, share):
    sizes = {"hidden_size": 48, "intermediate_size": 160, "num_hidden_layers": 24}
    model = load_model(save_tiny_model(tmp_path / "model", **sizes), precision=precision)
    ids = np.random.default_rng(0).integers(200, size=(4, 60))
    trainer = Trainer(model, Recipe(rank=2), total_steps=1)

    def measured():
        tracemalloc.start()
        gradients = trainer.loss_and_gradients(Batch(ids, ids))[1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, np.concatenate([each.numpy().ravel() for each in gradients.values()])

    trainer.step(Batch(ids, ids))
    light, found = measured()
    monkeypatch.setattr(_loss, "lighten", lambda *_, **__: None)
    heavy, expected = measured()
    assert light < share * heavy
    assert abs(found - expected).max() <= (precision == "reduced") * 0.02 * abs(expected).max()


def peft_adapter(base, folder, *, saving=(), **options):
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, **options)
    reference = peft.get_peft_model(reference_model(base), config)
    reference.save_pretrained(folder, **dict(saving))
    return reference


def test_training_starts_from_an_adapter_with_its_shape_and_scale(tiny, train, tmp_path):
    start = peft_adapter(tiny(), tmp_path / "start", use_rslora=True, layers_to_transform=[1])
    result = train(adapter=tmp_path / "start", batch_size=12)
    assert result.losses == pytest.approx([mean_loss(start, tiny(), TEXTS)], abs=1e-4)
    trained = peft.PeftModel.from_pretrained(reference_model(tiny()), tmp_path / "out")
    more = train(adapter=tmp_path / "start", batch_size=12, steps=2)
    assert more.losses == pytest.approx([mean_loss(trained, tiny(), TEXTS)], abs=1e-4)
    with pytest.raises(ValueError, match="began with another `adapter`"):
        train(batch_size=12, steps=3)


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["a head of its own", "tied"])
def test_tables_saved_beside_an_adapter_must_be_the_models_own(tiny, tmp_path, family):
    reference = peft_adapter(tiny(family), tmp_path, saving={"save_embedding_layers": True})
    assert_agrees(load_model(tiny(family), adapter=tmp_path), reference, IDS, tokens=2)
    with torch.no_grad():
        reference.get_input_embeddings().weight[-1] += 0.01
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(NotImplementedError, match=r"embed_tokens\.weight, which differs"):
        load_model(tiny(family), adapter=tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "phi3", "mixtral"])
def test_a_merged_folder_is_what_peft_merges(tiny, train, command, tmp_path, family):
    train(model=tiny(family), steps=2, learning_rate=0.03)
    options = "--adapter", tmp_path / "out", "--output", tmp_path / "merged"
    assert command("merge", tiny(family), *options, "--json") == {"output": str(options[-1])}
    merged = reference_model(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(reference_model(tiny(family)), tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
    with pytest.raises(FileExistsError, match="choose another --output"):
        command("merge", tiny(family), *options)


def test_merging_may_change_the_type_but_needs_plain_weights(tiny, tmp_path):
    peft_adapter(tiny(), adapter := tmp_path / "adapter")
    merge_adapter(tiny(), adapter=adapter, output=tmp_path / "half", dtype="bfloat16")
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half", dtype="auto")
    assert half.dtype == torch.bfloat16
    assert {it.dtype.name for it in open_checkpoint(tmp_path / "half").values()} == {"bfloat16"}
    write_gguf(tmp_path / "model.gguf", tiny(), "F32")
    with pytest.raises(ValueError, match="unquantized safetensors"):
        merge_adapter(tmp_path / "model.gguf", adapter=adapter, output=tmp_path / "other")


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_stored_head_stays_tied_only_if_it_is_a_copy(edited, train, tmp_path, is_copy):
    path = (folder := edited("qwen2")) / "model.safetensors"
    arrays = open_checkpoint(path, mmap=False).load()
    head = arrays["model.embed_tokens.weight"] * np.float32(1 if is_copy else 2)
    save_checkpoint(path, arrays | {"lm_head.weight": head})
    train(model=folder, full=True, steps=1)
    reference = reference_model(tmp_path / "out")
    assert (reference.lm_head.weight is reference.model.embed_tokens.weight) == is_copy
    assert_agrees(load_model(tmp_path / "out"), reference, IDS, tokens=1)


def test_a_state_of_version_1_goes_on_reading_records_as_it_did(train, tmp_path):
    records = [{"text": text, "instruction": "a", "output": "b"} for text in TEXTS]
    data = write_records(tmp_path / "alpaca.jsonl", records)
    expected = train("whole", data=data, field="text").losses
    train(data=data, field="text", steps=1)
    with open_checkpoint(path := tmp_path / "out" / "training_state.safetensors") as state:
        arrays, record = state.load(), json.loads(state.metadata["millpond_training"])
    del record["prefers_text"], record["recipe"]["pack"], record["recipe"]["field"]
    save_checkpoint(path, arrays, metadata={"millpond_training": record | {"version": 1}})
    assert train(data=data, steps=2).losses + train(data=data).losses == expected[1:]


def test_a_run_on_the_hub_writes_to_its_branch_and_resumes_from_it(tiny, chats, monkeypatch):
    from huggingface_hub import HfFileSystem, constants

    files = {"README.md": b""}

    def name_on_branch(path):
        return re.fullmatch(r"(?:hf://)?team/model@runs/(.+)", path)[1]

    def commit(path, data):
        files[name_on_branch(path)] = data
        hub.commit("team/model", {k: v for k, v in files.items() if v is not None}, "runs")

    class Upload(io.BytesIO):
        def __init__(self, path, **options):
            self.path = path

        def close(self):
            if not self.closed:
                commit(self.path, self.getvalue())
            super().close()

    def move(_, source, target, **options):
        commit(target, files.pop(name_on_branch(source)))

    monkeypatch.setattr(HfFileSystem, "_open", Upload)
    monkeypatch.setattr(HfFileSystem, "invalidate_cache", lambda *_, **__: None)
    monkeypatch.setattr(HfFileSystem, "mv", move)
    monkeypatch.setattr(HfFileSystem, "rm_file", lambda _, path, **options: commit(path, None))
    with running(Site()) as storage, running(Hub(storage)) as hub:
        for branch in ("main", "runs"):
            hub.commit("team/model", dict(files), branch)
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)  # which is read on import
        options = {"data": chats, "storage_options": {"hf": {"endpoint": hub.endpoint}}}
        results = [
            finetune(tiny(), output="hf://team/model@runs", steps=n, **options) for n in (1, 2)
        ]
    assert results[1].resumed_from == 1
    assert len(files["training_log.jsonl"].splitlines()) == 2
    assert files["adapter_config.json"]
    assert files["adapter_model.safetensors"]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_what_a_multimodal_model_learns_loads_in_transformers(train, tmp_path, family):
    folder = save_multimodal(tmp_path / "model", family)
    options = {"model": folder, "steps": 1, "learning_rate": 0.03}
    train(**options)
    adapted = peft.PeftModel.from_pretrained(reference_model(folder), tmp_path / "out")
    merge_adapter(folder, adapter=tmp_path / "out", output=tmp_path / "merged")
    for reference in (adapted, reference_model(tmp_path / "merged")):
        assert_agrees(load_model(folder, adapter=tmp_path / "out"), reference, IDS, tokens=1)
    train("full", full=True, **options)
    whole, report = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "full", output_loading_info=True
    )
    assert not any(report.values())
    assert_agrees(load_model(tmp_path / "full"), whole.eval(), IDS, tokens=1)
    assert (load_model(tmp_path / "full").logits(IDS) != load_model(folder).logits(IDS)).any()
