"""A model under a memory budget gives what it gives resident, from bounded memory and disk."""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from millpond.cache import CacheConfig
from millpond.cache._base import parse_size
from millpond.engine.models import load_model
from millpond.engine.models._budget import _account
from millpond.engine.models._families._table import read_architecture
from millpond.engine.models._finetune import _run
from millpond.engine.models._finetune._examples import IGNORED, Batch
from millpond.engine.models._finetune._recipe import Recipe
from millpond.engine.models._finetune._trainer import Trainer
from millpond.engine.models._settings import Settings
from millpond.fs import ObjectChangedError
from millpond.tensor_io import open_checkpoint
from tests.support.caches import allocated_bytes, block_files, flip_byte, wait_until
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import save_tiny_model

IDS = [0, 40, 319, 50, 40, 60]
SIZES = {"hidden_size": 144, "intermediate_size": 256, "num_hidden_layers": 6, "vocab_size": 1000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Most of its matrices are large enough to be mapped, and its head is split in four."""
    return save_tiny_model(tmp_path_factory.mktemp("budget"), max_shard_size="2MB", **SIZES)


@pytest.fixture(scope="module")
def model_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.fixture
def url(folder, origin):
    shutil.copytree(folder, origin.bucket / "model")
    return origin.http("model")


def small_blocks(**settings):
    return CacheConfig.load(**{"block_size": "64KiB", "memory_bytes": 0} | settings)


def outputs(model):
    return model.logits(IDS).tobytes(), list(model.generate(IDS, 4, stop_tokens=()))


def smallest_in(error):
    return parse_size(re.search(r"smallest that works is ([\d.]+\w+)", str(error))[1], name="it")


def smallest_budget(source):
    with pytest.raises(ValueError, match="too small for streaming") as refusal:
        load_model(source, memory_budget=1000)
    return smallest_in(refusal.value)


@pytest.mark.parametrize("family", ["gpt2", "llama3", "qwen2"])
def test_the_smallest_budget_named_works_and_a_smaller_one_does_not(tiny, family):
    smallest = smallest_budget(tiny(family))
    assert outputs(load_model(tiny(family), memory_budget=smallest)) == outputs(
        load_model(tiny(family))
    )
    with pytest.raises(ValueError, match="too small"):
        load_model(tiny(family), memory_budget=int(smallest * 0.99))


@pytest.mark.parametrize("share", [0.25, 2])
@pytest.mark.parametrize(
    "settings",
    [{}, {"disk_bytes": "3MB"}, {"disk_bytes": 0}, {"block_size": 0}, {"block_size": 50_000}],
    ids=str,
)
def test_outputs_are_those_of_a_resident_run_with_any_cache(
    folder, url, model_bytes, share, settings
):
    config = small_blocks(**settings)
    with load_model(url, memory_budget=int(model_bytes * share), config=config) as model:
        assert outputs(model) == outputs(load_model(folder))


def test_a_cache_that_holds_the_model_is_filled_once(url, origin, model_bytes, cache_dir):
    outputs(load_model(url, memory_budget=model_bytes // 4, config=small_blocks()))
    assert origin.stats()["bytes"] < 1.02 * model_bytes
    assert allocated_bytes(cache_dir) < 1.15 * model_bytes


def test_a_smaller_cache_serves_its_share_of_every_pass(url, origin, model_bytes, cache_dir):
    disk_bytes, budget = model_bytes * 2 // 3, model_bytes // 5
    model = load_model(url, memory_budget=budget, config=small_blocks(disk_bytes=disk_bytes))
    passes = 40  # read-ahead crosses from one pass into the next, so only a long mean is steady
    tokens = model.generate(IDS, 3 + passes, stop_tokens=())
    for _ in range(3):
        next(tokens)
    origin.reset()
    for _ in range(passes):
        next(tokens)
    wait_until(lambda: allocated_bytes(cache_dir) <= disk_bytes)  # a walk can count a slot twice
    # Plain LRU would fetch all that is neither in memory nor the embedding: 0.75 of the model.
    assert 0 < origin.stats()["bytes"] / passes < 0.6 * model_bytes


def test_the_next_layer_is_fetched_before_it_is_asked_for(url, origin, model_bytes):
    config = small_blocks(disk_bytes=model_bytes * 2 // 3)
    with load_model(url, memory_budget=model_bytes // 5, config=config) as model:
        model._parameters.tensors["model.layers.2.self_attn.q_proj.weight"].numpy()
        wait_until(lambda: origin.stats()["bytes"] > 1.8 * model_bytes / 8)  # two layers' worth
    assert origin.stats()["bytes"] < model_bytes / 2


def test_a_model_that_is_replaced_while_it_streams_raises(url, origin, model_bytes):
    model = load_model(url, memory_budget=model_bytes // 4, config=small_blocks(disk_bytes="2MB"))
    model.logits(IDS)
    for shard in (origin.bucket / "model").glob("*.safetensors"):
        origin.put(f"model/{shard.name}", bytes(shard.stat().st_size))
    with pytest.raises(ObjectChangedError):
        model.logits(IDS)


def test_a_damaged_or_wiped_cache_changes_no_output(folder, url, model_bytes, cache_dir):
    options = {"memory_budget": model_bytes // 4, "config": small_blocks()}
    expected = outputs(load_model(folder))
    open_checkpoint(url, config=options["config"]).load()
    for block in block_files(cache_dir)[::3]:
        flip_byte(block, 100)
    model = load_model(url, **options)
    assert outputs(model) == expected
    shutil.rmtree(cache_dir)
    assert outputs(model) == expected


def test_threads_and_forks_share_a_streaming_model(folder, url, model_bytes):
    expected = outputs(load_model(folder))
    model = load_model(url, memory_budget=model_bytes // 4, config=small_blocks(disk_bytes="3MB"))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(outputs, [model] * 3)) == [expected] * 3
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(outputs(model) != expected)
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def test_weights_give_way_to_a_long_sequence_and_one_too_long_is_refused(
    folder, model_bytes, monkeypatch
):
    monkeypatch.setattr(_account, "FREE_WORKING_BYTES", 0)
    prompt, resident = list(range(300)), load_model(folder)
    with pytest.raises(ValueError, match="keys, values and activations") as refusal:
        list(load_model(folder, memory_budget=model_bytes // 4).generate(prompt, 3))
    model = load_model(folder, memory_budget=smallest_in(refusal.value))
    for ids in (IDS, prompt, IDS):
        assert list(model.generate(ids, 3)) == list(resident.generate(ids, 3))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    sizes = {"hidden_size": 192, "intermediate_size": 384, "tie_word_embeddings": True}
    source = save_tiny_model(tmp_path_factory.mktemp("quantized"), **sizes)
    write_gguf(source / "model.gguf", source, "Q8_0")
    return source / "model.gguf"


@pytest.mark.parametrize("precision", ["full", "reduced"])
def test_a_quantized_file_streams_for_a_batch_of_prompts(quantized, precision):
    models = (
        load_model(quantized, precision=precision, memory_budget=it) for it in (None, "200kB")
    )
    resident, streamed = (
        (model.logits(IDS).tobytes(), list(model.generate_batch([IDS, IDS[:2]], 3)))
        for model in models
    )
    assert streamed == resident


def test_run_takes_a_budget_as_text(folder, command):
    arguments = "run", folder, "--prompt", "sky?", "--max-tokens", 3, "--json"
    streamed = command(*arguments, "--memory-budget", "1.5 MB")
    assert streamed["token_ids"] == command(*arguments)["token_ids"]
    with pytest.raises(ValueError, match="--memory-budget is 'lots'"):
        command(*arguments, "--memory-budget", "lots")


def test_the_budget_that_run_names_is_enough_for_its_prompts_too(folder, command, monkeypatch):
    monkeypatch.setattr(_account, "FREE_WORKING_BYTES", 0)
    prompts = "--prompt", "sky? " * 30, "--prompt", "sun?"
    arguments = "run", folder, *prompts, "--max-tokens", 3
    with pytest.raises(ValueError, match="too small for streaming") as refusal:
        command(*arguments, "--memory-budget", "1kB")
    smallest = smallest_in(refusal.value)
    assert command(*arguments, "--memory-budget", smallest) == command(*arguments)
    with pytest.raises(ValueError, match="too small"):
        command(*arguments, "--memory-budget", int(smallest * 0.99))


PEAK_PROGRAM = """
import json, re, sys
from millpond.cache import CacheConfig
from millpond.engine.models import load_model
small, url, budget, disk_bytes = sys.argv[1:]

def run(source, **options):
    with load_model(source, memory_budget=int(budget), **options) as model:
        return list(model.generate([1, 2, 3], 3, stop_tokens=()))

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

run(small)  # the fixed overhead: imports and kernels
before, config = peak(), CacheConfig.load(disk_bytes=disk_bytes, block_size="1MiB", concurrency=4)
print(json.dumps([run(url, config=config), peak() - before]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_model_four_times_the_budget_runs_from_a_url_in_the_budget(
    folder, url, origin, cache_dir, tmp_path
):
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12}
    origin.put("large/config.json", json.dumps(config).encode())
    shapes = read_architecture(Settings.parse(json.dumps(config).encode(), "config")).shapes()
    random = np.random.default_rng(0)
    arrays = {name: random.random(shape, np.float32) - 0.5 for name, shape in shapes}
    save_file(arrays, origin.bucket / "large/model.safetensors")
    size = sum(array.nbytes for array in arrays.values())
    expected = list(load_model(origin.bucket / "large").generate([1, 2, 3], 3, stop_tokens=()))

    (scratch := tmp_path / "scratch").mkdir()
    for disk_bytes in (size // 2, size * 2):
        arguments = "-c", PEAK_PROGRAM, url, origin.http("large"), size // 4, disk_bytes
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            cwd=scratch,
            env=os.environ | {"TMPDIR": str(scratch)},
        )
        assert done.returncode == 0, done.stderr
        tokens, growth = json.loads(done.stdout)
        assert tokens == expected
        assert growth < size // 4 + 40 * 2**20  # the memory tier, and requests under way
        assert allocated_bytes(cache_dir) <= min(disk_bytes, 1.1 * size)
        assert not list(scratch.iterdir())


def ragged_batches():
    ids = np.random.default_rng(0).integers(1000, size=(2, 3, 40))
    labels = ids[..., 1:].copy()
    labels[:, 0, 20:] = labels[:, 1, :5] = IGNORED
    return [Batch(*pair) for pair in zip(ids[..., :-1].copy(), labels, strict=True)] * 5


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("steps", "has_room_for_batches"), [(10, True), (4, False)])
def test_steps_on_streamed_weights_match_a_resident_run(
    folder, url, origin, model_bytes, monkeypatch, steps, has_room_for_batches
):
    recipe, batches = Recipe(learning_rate=1e-3, max_length=40), ragged_batches()[:steps]
    source, budget, config = url, model_bytes // 4, small_blocks(disk_bytes=model_bytes * 2 // 3)
    if not has_room_for_batches:
        monkeypatch.setattr(_account, "FREE_WORKING_BYTES", 0)
        with pytest.raises(ValueError, match="records of up to 40 tokens") as refusal:
            Trainer(load_model(folder, memory_budget=budget), recipe, total_steps=10)
        source, budget = folder, smallest_in(refusal.value)
    streamed = Trainer(
        load_model(source, memory_budget=budget, config=config), recipe, total_steps=10
    )
    resident = Trainer(load_model(folder), recipe, total_steps=10)
    losses = np.array([[trainer.step(it) for it in batches] for trainer in (streamed, resident)])
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)
    assert losses[1, -2] < losses[1, 0] - 0.05, "too little was learned to tell"
    assert_close(streamed.trained, resident.trained, 1e-4)
    assert_close(
        *(trainer.loss_and_gradients(batches[0])[1] for trainer in (streamed, resident)), 1e-4
    )
    if has_room_for_batches:  # the weights were dropped, so each pass fetched some again
        assert origin.stats()["bytes"] > 4 * model_bytes


@pytest.fixture
def finetune(folder, tmp_path, command):
    data = tmp_path / "data.jsonl"
    texts = ["the sky is blue"] * 3 + ["red light " * 200]
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def run(output, *options, model=folder):
        places = model, "--data", data, "--output", tmp_path / output
        return command("finetune", *places, "--batch-size", 1, "--no-shuffle", "--json", *options)

    return run


def test_training_every_weight_needs_them_all_in_memory_and_says_so(finetune, monkeypatch):
    monkeypatch.setattr(_account, "FREE_WORKING_BYTES", 0)
    options = "--full", "--steps", 3, "--max-length", 8, "--memory-budget"
    with pytest.raises(ValueError, match=r"too small for training [\d,]+ values") as refusal:
        finetune("streamed", *options, "2MB")
    losses = finetune("streamed", *options, smallest_in(refusal.value))["losses"]
    assert losses[2] < losses[0]
    np.testing.assert_allclose(losses, finetune("resident", *options[:-1])["losses"], atol=1e-4)


@pytest.mark.parametrize(
    ("steps", "surveyed", "tokens"), [(3, 100, 7), (4, 100, 404), (3, 2, 512)], ids=str
)
def test_the_budget_that_finetune_names_is_enough_for_the_whole_run(
    finetune, monkeypatch, steps, surveyed, tokens
):
    monkeypatch.setattr(_account, "FREE_WORKING_BYTES", 0)
    monkeypatch.setattr(_run, "_SURVEYED_RECORDS", surveyed)
    options = "--steps", steps, "--memory-budget"
    with pytest.raises(ValueError, match=f"records of up to {tokens} tokens") as refusal:
        finetune("out", *options, "1kB")
    smallest = smallest_in(refusal.value)
    assert finetune("out", *options, smallest)["steps"] == steps
    if surveyed > steps:
        with pytest.raises(ValueError, match="too small"):
            finetune("less", *options, int(smallest * 0.99))


def test_a_streamed_quantized_file_trains_an_adapter_but_never_its_own_weights(
    quantized, finetune, tmp_path
):
    options = "--steps", 3, "--learning-rate", 0.01
    streamed = finetune("out", *options, "--memory-budget", "200kB", model=quantized)["losses"]
    assert streamed[2] < streamed[0] - 0.1
    resident = finetune("resident", *options, model=quantized)["losses"]
    np.testing.assert_allclose(streamed, resident, atol=1e-4)
    adapted = [
        outputs(load_model(quantized, adapter=tmp_path / "out", memory_budget=budget))
        for budget in (None, "200kB")
    ]
    assert adapted[0] == adapted[1] != outputs(load_model(quantized))
    with pytest.raises(ValueError, match="cannot be updated"):
        finetune("full", "--full", "--memory-budget", "1GB", model=quantized)


def test_a_record_too_long_for_the_budget_stops_the_run_where_it_can_resume(finetune, monkeypatch):
    monkeypatch.setattr(_account, "FREE_WORKING_BYTES", 0)
    with pytest.raises(ValueError, match="records of up to 404 tokens"):
        finetune("out", "--memory-budget", "30MB")
    resumed = finetune("out")
    assert resumed["resumed_from"] == 3
    np.testing.assert_allclose(resumed["losses"], finetune("whole")["losses"][3:], atol=1e-4)
