"""Under a budget, experts are cached by use: the same tokens, from bounded memory and few reads."""

import functools
import json
import multiprocessing
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from millpond.engine.models import load_model
from millpond.engine.models._budget import _cold_spell, _expert, _expert_book, _overhead
from millpond.engine.models._finetune._recipe import Recipe
from millpond.engine.models._finetune._trainer import Trainer
from millpond.engine.models._load import read_architecture
from millpond.engine.models._settings import Settings
from millpond.fs import ObjectChangedError, StoreUnreachableError
from millpond.tensor_io import open_checkpoint
from tests.engine.models.families.convert import ARCHIVE
from tests.engine.models.families.forms import as_fp8, rewrite
from tests.engine.models.test_budget import (
    IDS,
    PEAK_PROGRAM,
    assert_close,
    outputs,
    ragged_batches,
    small_blocks,
    smallest_budget,
)
from tests.support.caches import allocated_bytes, block_files, flip_byte, wait_until
from tests.support.interrupts import at_every_step, ctrl_c
from tests.support.tiny_models import DENSE_FAMILIES, EXPERT_FAMILIES, save_tiny_model

LAYERS, EXPERTS = 3, 12
EXPERT_BYTES = 3 * 144 * 128 * 4  # each matrix is large enough to be mapped
SIZES = {"hidden_size": 144, "intermediate_size": 128, "vocab_size": 1000}
SIZES |= {"num_hidden_layers": LAYERS, "num_local_experts": EXPERTS}
ALL_EXPERTS_BYTES = LAYERS * EXPERTS * EXPERT_BYTES
PROMPT = np.random.default_rng(0).integers(320, size=700).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda family: save_tiny_model(tmp_path_factory.mktemp(family), family, **SIZES)
    )


@pytest.fixture(scope="module")
def folder(saved):
    return saved("mixtral")


@pytest.fixture(scope="module")
def expected(folder):
    return outputs(load_model(folder))


@pytest.fixture
def url(folder, origin):
    shutil.copytree(folder, origin.bucket / "model")
    return origin.http("model")


def with_room_for(experts, source, folder, **settings):
    """The model, in a budget that holds the rest of its weights and about so many experts."""
    rest = (folder / "model.safetensors").stat().st_size - ALL_EXPERTS_BYTES - 1000 * 144 * 4
    budget = rest + int(experts * EXPERT_BYTES)
    return load_model(source, memory_budget=budget, config=small_blocks(**settings))


@pytest.mark.parametrize("family", [*EXPERT_FAMILIES, *DENSE_FAMILIES])
def test_every_family_gives_the_resident_bits_from_the_smallest_budget_up(tiny, family):
    def results(budget):
        model = load_model(tiny(family), memory_budget=budget)
        batch = model.generate_batch([PROMPT[:50], IDS, IDS[:2]], 3, stop_tokens=())
        return model.logits(PROMPT[:100]).tobytes(), outputs(model), list(batch)

    smallest, resident = smallest_budget(tiny(family)), results(None)
    for budget in (smallest, 2 * smallest, "1GB"):
        assert results(budget) == resident


def test_gguf_files_from_the_converter_give_the_resident_bits(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (tmp_path / f"{family}.gguf" for family in EXPERT_FAMILIES):
        ids, models = (
            [5, 9, 200, 7],
            [load_model(path, memory_budget=it) for it in (None, smallest_budget(path))],
        )
        assert len({model.logits(ids).tobytes() for model in models}) == 1
        assert len({tuple(model.generate(ids, 4, stop_tokens=())) for model in models}) == 1


def test_mapped_experts_with_small_scales_apart_give_the_resident_bits(origin, tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 256, "num_local_experts": 8}
    folder = rewrite(
        origin.bucket / "model",
        lambda tensors: as_fp8(tensors, (128, 128), "_scale_inv")[0],
        source=save_tiny_model(tmp_path / "exact", "mixtral", **sizes),
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    )
    for disk_bytes in ("1GB", 0):
        config = small_blocks(disk_bytes=disk_bytes)
        model = load_model(origin.http("model"), memory_budget="2.5MB", config=config)
        assert outputs(model) == outputs(load_model(folder))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"], ids=["one tensor each", "stacked"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"disk_bytes": "5MB"}, {"disk_bytes": 0}, {"block_size": 0}, {"block_size": "1MiB"}],
    ids=str,
)
def test_outputs_are_those_of_a_resident_run_with_any_cache(saved, origin, family, settings):
    folder = shutil.copytree(saved(family), origin.bucket / "model")
    with with_room_for(9, origin.http("model"), folder, **settings) as model:
        assert outputs(model) == outputs(load_model(folder))


@pytest.mark.parametrize("experts", [3, 20])
@pytest.mark.parametrize("length", [100, 700])
def test_a_prompt_reads_each_expert_once(folder, url, origin, experts, length):
    model = with_room_for(experts, url, folder, disk_bytes=0, block_size=0)
    model.logits(IDS[:1])
    origin.reset()
    found = model.logits(PROMPT[:length])
    assert 0.4 * ALL_EXPERTS_BYTES < origin.stats()["bytes"] < 1.15 * ALL_EXPERTS_BYTES
    np.testing.assert_allclose(found, load_model(folder).logits(PROMPT[:length]), atol=1e-4)


def test_a_cold_run_fetches_little_more_than_the_experts_that_it_uses(folder, url, origin):
    with_room_for(20, url, folder).logits(IDS[:1])
    assert origin.stats()["bytes"] < 0.6 * (folder / "model.safetensors").stat().st_size


def test_experts_in_frequent_use_outlast_a_run_of_others(folder, url, origin):
    model = with_room_for(2 * LAYERS + 6, url, folder, disk_bytes=0)
    cache = model._parameters.streaming.mixtures.cache
    for token in [5] * 30 + list(range(100, 108)):  # under LRU, these would displace its experts
        model.logits([token])
    before = cache.missed_bytes
    model.logits([5])
    assert cache.missed_bytes == before > 3 * 2 * LAYERS * EXPERT_BYTES


def mapped_bytes(path):
    """How much of a file this process has in memory."""
    parts = re.findall(rf" {path}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, parts))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("drops_together", [True, False])
def test_a_decode_step_keeps_the_same_experts_without_python(
    folder, tmp_path, monkeypatch, drops_together
):
    def run(name):
        copy = shutil.copytree(folder, tmp_path / name)
        model = with_room_for(14, copy, folder)
        cache, counted = model._parameters.streaming.mixtures.cache, []
        count = cache._count_uses
        cache._count_uses = lambda *arguments: counted.append(1) or count(*arguments)
        pairs = model.generate_batch([IDS, IDS[:2]], 40, 1.0, seed=0, stop_tokens=())
        states = [(it, cache.missed_bytes, cache._book.is_held.tolist()) for it in pairs]
        size = (copy / "model.safetensors").stat().st_size
        assert 0 < mapped_bytes(copy / "model.safetensors") < size - 20 * EXPERT_BYTES
        return states, len(counted)

    monkeypatch.setattr(_cold_spell, "_reads_from_disk", lambda: 0)
    if not drops_together:
        monkeypatch.setattr(_expert_book, "can_drop_together", lambda: False)
    found, quick_calls = run("quick")
    monkeypatch.setattr(_expert_book.Book, "bind", lambda *_: None)
    expected, calls = run("slow")
    assert found == expected
    assert quick_calls < calls / 3


def test_the_next_layers_likely_experts_are_fetched_before_it_runs(folder, url, origin):
    model = with_room_for(20, url, folder, disk_bytes=0)
    parameters, architecture = model._parameters, model._architecture
    x = np.random.default_rng(0).standard_normal((1, 1, 144), np.float32)
    following = architecture.mixture(1)
    likely, _ = following.route(parameters, x)
    parameters.mix(architecture.mixture(0), x, addend=x)
    experts = parameters.streaming.mixtures.cache.experts
    tasks = [it for e in likely.numpy().flat for it in experts[EXPERTS + e]._arriving.values()]
    wait_until(lambda: all(task.done() for task in tasks))
    parameters.streaming.mixtures._layers.pop()  # so that it makes no guess of its own
    origin.set(deny_from=1)
    found = parameters.mix(following, x, addend=x)
    resident = load_model(folder)._parameters.mix(following, x, addend=x)
    np.testing.assert_array_equal(found.numpy(), resident.numpy())


def test_a_small_disk_cache_keeps_its_share_and_the_rest_comes_without_whole_blocks(
    folder, url, origin, cache_dir
):
    model = with_room_for(8, url, folder, disk_bytes="7MB", block_size="1MiB")
    model.logits(PROMPT[:100])
    origin.reset()
    model.logits(PROMPT[:100])
    assert 0 < origin.stats()["bytes"] < 0.95 * ALL_EXPERTS_BYTES
    assert allocated_bytes(cache_dir) <= 7e6


@pytest.mark.parametrize("free", ["_FREE_VOCABULARY", "_FREE_DOWNLOAD_BYTES"])
def test_experts_give_way_to_a_large_tokenizer_or_download_but_nothing_is_refused(
    folder, url, expected, monkeypatch, free
):
    usual = with_room_for(20, url, folder, disk_bytes=0)._parameters.streaming.mixtures.cache
    monkeypatch.setattr(_overhead, free, 0)
    model = with_room_for(20, url, folder, disk_bytes=0)
    assert model._parameters.streaming.mixtures.cache.room <= usual.room - 900_000
    assert outputs(model) == expected


def test_a_damaged_or_wiped_cache_changes_no_output(folder, url, expected, cache_dir):
    open_checkpoint(url, config=small_blocks()).load()
    for block in block_files(cache_dir)[::2]:
        flip_byte(block, 100)
    model = with_room_for(9, url, folder)
    assert outputs(model) == expected
    shutil.rmtree(cache_dir)
    assert model.logits(PROMPT[:99]).tobytes() == load_model(folder).logits(PROMPT[:99]).tobytes()


def test_a_model_that_is_replaced_raises(folder, url, origin):
    model = with_room_for(9, url, folder, disk_bytes=0)
    model.logits(IDS)
    origin.put("model/model.safetensors", bytes((folder / "model.safetensors").stat().st_size))
    with pytest.raises(ObjectChangedError):
        model.logits(IDS)


def test_a_closed_model_fetches_no_more(folder, url):
    with with_room_for(9, url, folder, disk_bytes=0) as model:
        model.logits(IDS)
    with pytest.raises(ValueError, match="closed"):
        model.logits(IDS)


@pytest.mark.parametrize(
    ("fault", "error"), [("deny_from", PermissionError), ("down", StoreUnreachableError)]
)
def test_the_model_works_again_after_the_store_has_failed(
    folder, url, origin, expected, fault, error
):
    model = with_room_for(9, url, folder, disk_bytes=0, patience=0)
    model.logits(IDS)
    origin.set(**{fault: 1})
    with pytest.raises(error):
        outputs(model)
    origin.set(**{fault: 0})
    assert outputs(model) == expected


def test_after_ctrl_c_nothing_waits_for_the_reads_that_it_left(folder, url, expected, monkeypatch):
    model, read, never = with_room_for(9, url, folder), _expert._read, threading.Event()
    model.logits(IDS[:1])
    stuck = []

    def hang_once(piece):
        stuck.append(piece)
        if stuck[0] is piece and stuck.count(piece) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            never.wait()
        return read(piece)

    monkeypatch.setattr(_expert, "_read", hang_once)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            outputs(model)
        assert outputs(model) == expected
    finally:
        signal.signal(signal.SIGINT, handler)
        never.set()


@pytest.mark.parametrize("disk_bytes", ["1GB", 0])
def test_ctrl_c_at_any_step_leaves_the_experts_right_and_within_their_room(folder, url, disk_bytes):
    model, resident = with_room_for(5, url, folder, disk_bytes=disk_bytes), load_model(folder)
    mixture, cache = model._architecture.mixture(0), model._parameters.streaming.mixtures.cache
    inputs = np.random.default_rng(0).standard_normal((7, 1, 2, 144), np.float32)

    def mix(step, model=model):
        x = inputs[step % len(inputs)]
        return model._parameters.mix(mixture, x, addend=x).numpy()

    mix(0)
    for step in at_every_step(mix, ctrl_c, stride=11 if disk_bytes else 59):
        np.testing.assert_array_equal(mix(step + 1), mix(step + 1, resident))
        assert np.dot([it.size for it in cache.experts], cache._book.is_held) <= cache.room


def test_a_signal_handler_that_runs_the_model_it_interrupted_is_refused(folder, expected):
    model = with_room_for(9, folder, folder)
    cache = model._parameters.streaming.mixtures.cache
    with pytest.raises(OSError, match="signal handler"):
        cache.serve(0, np.array([[0, 1]]), None, lambda *_: model.logits(IDS))
    assert outputs(model) == expected


def test_threads_share_a_model_and_a_child_forked_among_them_can_use_it(folder, url, expected):
    model = with_room_for(9, url, folder, disk_bytes="5MB")
    outputs(model)
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(outputs, [model] * 6)
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: sys.exit(outputs(model) != expected)
            )
            child.start()
            child.join()
            assert child.exitcode == 0
        assert list(found) == [expected] * 6


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_an_adapter_trains_through_cached_experts_as_through_resident_ones(saved, family):
    recipe, batches = Recipe(learning_rate=1e-3, max_length=40), ragged_batches()[:2]
    streamed, resident = (
        Trainer(load_model(saved(family), memory_budget=budget), recipe, total_steps=2)
        for budget in (3_000_000, None)
    )
    losses = [[trainer.step(it) for it in batches] for trainer in (streamed, resident)]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)
    # At the same weights, since Adam makes a whole step of rounding in a gradient near zero.
    streamed.restore(resident.state(), resident.steps_taken)
    assert_close(*(it.loss_and_gradients(batches[0])[1] for it in (streamed, resident)), 1e-4)


def test_experts_of_one_layer_in_different_types_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    arrays = load_file(copy / "model.safetensors")
    name = "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    save_file(arrays | {name: arrays[name].astype(np.float16)}, copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.1.* stored in different ways"):
        load_model(copy, memory_budget="1GB")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_model_five_times_the_budget_runs_in_the_budget(folder, url, origin, cache_dir):
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": 288, "intermediate_size": 512, "num_local_experts": 32}
    origin.put("large/config.json", json.dumps(config).encode())
    shapes = read_architecture(Settings.parse(json.dumps(config).encode(), "config")).shapes()
    random = np.random.default_rng(0)
    arrays = {name: (random.random(shape, np.float32) - 0.5) / 4 for name, shape in shapes}
    save_file(arrays, origin.bucket / "large/model.safetensors")
    size = sum(array.nbytes for array in arrays.values())
    expected = list(load_model(origin.bucket / "large").generate(range(1, 80), 3, stop_tokens=()))
    program = PEAK_PROGRAM.replace("[1, 2, 3]", "range(1, 80)")

    for source, disk_bytes in [(origin.http("large"), size // 2), (origin.bucket / "large", 0)]:
        arguments = "-c", program, url, source, size // 5, disk_bytes
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)
        assert done.returncode == 0, done.stderr
        tokens, growth = json.loads(done.stdout)
        assert tokens == expected
        assert growth < size // 5 + 40 * 2**20  # the memory tier, and requests under way
        assert allocated_bytes(cache_dir) <= size // 2
