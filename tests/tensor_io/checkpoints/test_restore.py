"""Nests of tensors and plain values come back as they were saved."""

import json
import pickle
import random
from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import FormatError, open_checkpoint, save_checkpoint
from tests.support.commands import run_command

KEYS = st.sampled_from(["a", "b", "a.b", "0", 0, 1, None, (1, "x"), 0.5, "", "__metadata__", "é"])
PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
PLAIN |= st.complex_numbers() | st.frozensets(st.integers(), max_size=1)
PLAIN |= st.sampled_from([np.float32(0.1), np.float64(2), np.int8(-3), np.True_])
ARRAYS = st.builds(np.arange, st.integers(0, 3), dtype=st.sampled_from(["u1", "f4", "i8"]))
NESTS = st.recursive(
    PLAIN | ARRAYS,
    lambda it: st.lists(it, max_size=3) | st.tuples(it, it) | st.dictionaries(KEYS, it, max_size=4),
    max_leaves=12,
)


def round_trip(folder, state, **options):
    save_checkpoint(folder, state, max_shard_bytes=options.pop("max_shard_bytes", None))
    return open_checkpoint(folder).restore(**options)


def trainer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 4)
    )
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def train(model, optimizer, schedule):
    for _ in range(2):
        optimizer.zero_grad()
        noise = random.random() + np.random.rand()
        model(torch.randn(8, 4) + noise).square().sum().backward()
        optimizer.step()
        schedule.step()
    return model.state_dict()


@settings(max_examples=80)
@given(nest=NESTS, limit=st.sampled_from([None, 8]))
def test_any_nest_comes_back_with_its_types(tmp_path, nest, limit):
    state = {"state": nest, "other": None}
    assert repr(round_trip(tmp_path, state, max_shard_bytes=limit)) == repr(state)


@pytest.mark.parametrize("framework", [None, "torch"])
def test_training_goes_on_exactly_from_a_restored_state(tmp_path, framework):
    train(*(parts := trainer()))
    state = {
        "parts": [part.state_dict() for part in parts],
        "rng": (torch.get_rng_state(), np.random.get_state(), random.getstate()),
    }
    save_checkpoint(tmp_path, state)
    expected, fresh = train(*parts), trainer()
    restored = open_checkpoint(tmp_path).restore(framework=framework)
    for part, its_state in zip(fresh, restored["parts"], strict=True):
        part.load_state_dict(its_state)
    setters = (torch.set_rng_state, np.random.set_state, random.setstate)
    for setter, its_state in zip(setters, restored["rng"], strict=True):
        setter(its_state)
    torch.testing.assert_close(train(*fresh), expected, rtol=0, atol=0)
    assert type(restored["parts"][0]) is OrderedDict
    assert type(restored["parts"][2]["milestones"]) is Counter


def test_the_file_is_plain_safetensors_and_holds_tied_tensors_once(tmp_path):
    weight = torch.arange(4.0).reshape(2, 2)
    state = {"model": {"in": weight, "out": weight.detach(), "turned": weight.T}, "step": 7}
    restored = round_trip(tmp_path, state)
    assert restored["model"]["in"] is restored["model"]["out"]
    torch.testing.assert_close(restored, state)
    plain = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert {name: it.tolist() for name, it in plain.items()} == {
        "model.in": weight.tolist(),
        "model.turned": weight.T.tolist(),
    }


def test_each_tensor_returns_to_its_framework_unless_one_is_named(tmp_path):
    import jax

    moments = namedtuple("Moments", ["count", "mu"])(1, jax.numpy.ones(2, "bfloat16"))
    state = [torch.ones(2), np.ones(2, "f4"), moments, jax.random.key(3), np.ones(2**16, "f4")]
    first, second, third, key, mapped = round_trip(tmp_path, state)
    assert (type(first), type(second)) == (torch.Tensor, np.ndarray)
    assert isinstance(third.mu, jax.Array) and repr(third) == repr(moments)
    assert jax.random.uniform(key) == jax.random.uniform(state[3])
    first += 1
    second += 1
    mapped += 1
    again = open_checkpoint(tmp_path).restore(framework="torch")
    assert [it.sum().item() for it in (*again[:2], again[2].mu, again[4])] == [2, 2, 2, 2**16]
    with pytest.raises(ValueError, match="framework is 'tf'"):
        open_checkpoint(tmp_path).restore(framework="tf")


def test_the_engine_s_optimizer_goes_on_from_a_restored_state(tmp_path):
    import millpond.engine as mp

    optimizer, parameters = mp.AdamW(0.1), {"layers": [np.ones(3, "f4"), np.ones(2, "f4")]}
    parameters, state = optimizer.update(parameters, parameters, optimizer.init(parameters))
    saved, its_state = round_trip(tmp_path, (parameters, state))
    ours, expected = (
        optimizer.update(saved, saved, its_state),
        optimizer.update(parameters, parameters, state),
    )
    assert [it.tolist() for it in ours[0]["layers"]] == [
        it.tolist() for it in expected[0]["layers"]
    ]


def test_a_flat_dict_has_no_record_of_nesting(tmp_path):
    restored = round_trip(tmp_path / "a.safetensors", {"a.b": np.ones(1), "sizes": [1, 2]})
    assert {name: it.tolist() for name, it in restored.items()} == {"a.b": [1], "sizes": [1, 2]}
    assert open_checkpoint(tmp_path / "a.safetensors").metadata == {}


def test_copying_and_converting_keep_the_nest(tmp_path):
    save_checkpoint(tmp_path / "a", {"model": {0: np.ones(1, "f4")}, "step": 7})
    save_checkpoint(tmp_path / "b", open_checkpoint(tmp_path / "a"))
    run_command("convert", tmp_path / "b", tmp_path / "c", "--dtype", "float16")
    assert repr(open_checkpoint(tmp_path / "c").restore()) == repr(
        {"model": {0: np.ones(1, "f2")}, "step": 7}
    )
    run_command("convert", tmp_path / "b", tmp_path / "d", "--prefix", "model.")
    assert list(open_checkpoint(tmp_path / "d").restore()) == ["0"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_save_file_restores_as_torch_loads_it(tmp_path, is_zip):
    train(*(parts := trainer()))
    state = {
        "model": parts[0].state_dict(),
        "adam": parts[1].state_dict(),
        "pair": (torch.ones(1), 2),
    }
    torch.save(state, path := tmp_path / "state.pt", _use_new_zipfile_serialization=is_zip)
    restored = pickle.loads(pickle.dumps(open_checkpoint(path))).restore()
    expected = torch.load(path)
    assert restored["adam"].pop("param_groups") == expected["adam"].pop("param_groups")
    torch.testing.assert_close(restored, expected, rtol=0, atol=0)
    assert restored["model"]["0.weight"] is restored["model"]["3.weight"]
    assert type(restored["pair"]) is tuple


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_restores_its_nesting(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {
        "model": {"a.weight": torch.ones(2), "layers": [torch.zeros(1), {"b": torch.ones(3)}]},
        "groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["a"]}],
        "pair": (torch.ones(1), None),
    }
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    assert repr(open_checkpoint(tmp_path).restore()) == repr(state)


def test_what_cannot_be_saved_is_named(tmp_path):
    (circle := []).append(circle)
    for state, complaint in [
        ({"a": [{"lr": range}]}, r"state\['a'\]\[0\]\['lr'\] holds a type"),
        ({"a": {object(): 1}}, r"state\['a'\] holds a object"),
        ({"a": circle}, "holds itself"),
        ({"a": [torch.ones(2).to_sparse()]}, "sparse"),
        ({"a": [np.array(["text"])]}, "'a.0' has dtype"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            save_checkpoint(tmp_path, state)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("root", "complaint"),
    [
        ({"numpy": "absent"}, "which it lacks"),
        (None, "no place for the tensor 'w'"),
        ({"os.system": ["ls"]}, "unknown kind"),
        ({"namedtuple": ["x(): pass", [], []]}, "malformed"),
        ({"scalar": ["object", "AAAAAAAAAAA="]}, "malformed"),
        ({"dict": [[[], 1]]}, "malformed"),
        (json.loads("[" * 200 + "]" * 200), "nested more than"),
        ("newer", "newer than this millpond"),
    ],
)
def test_a_damaged_record_is_refused(tmp_path, root, complaint):
    record = json.dumps({"version": 1 + (root == "newer"), "root": root})
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"w": np.ones(1)}, path, {"millpond.nest": record})
    with pytest.raises(FormatError, match=complaint):
        open_checkpoint(path).restore()
    assert list(open_checkpoint(path).load()) == ["w"]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_lists_in_a_flat_dict_are_stacked_for_other_readers_and_restored_as_lists(tmp_path, shape):
    rows = [np.full(shape, number, np.float32) for number in range(3)]
    state = {
        "rows": rows,
        "grid": [(rows[0], rows[1]), (rows[2], rows[0])],
        "mixed": [np.full(shape, 2**60 + 1), np.full(shape, 0.5)],
        "torch": [torch.full(shape, 7), torch.full(shape, 8)],
        "one": np.ones(2),
        "step": 5,
    }
    save_checkpoint(tmp_path, state)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    for name, value in state.items():
        np.testing.assert_array_equal(stored[name], np.asarray(value), strict=True)
    assert stored.keys() - state.keys() == {"mixed.0"}  # which stacking would round
    restored = open_checkpoint(tmp_path).restore()
    assert repr(restored) == repr(state)
    assert restored["grid"][1][1] is restored["rows"][0]
