"""What `load_model` refuses, and how weights arrive."""

import json
import shutil
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.engine.models import load_model
from millpond.engine.models._families._table import read_architecture
from millpond.engine.models._settings import Settings
from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.support.tiny_models import ALL_FAMILIES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "rwkv"}, "model_type .* is 'rwkv', which is not supported; .* llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act .* 'mish'"),
        ({"rope_scaling": {"type": "xpos", "factor": 4}}, "rope_scaling .* 'xpos'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type .* 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
    ],
)
def test_an_option_that_is_not_built_is_named_not_ignored(edited, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        load_model(edited(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size in .*config.json is missing"),
        ({"hidden_size": "60"}, "it must be a whole number"),
        ({"num_key_value_heads": 4}, "a divisor of the 6 heads"),
        ({"intermediate_size": 99}, r"has shape \[100,60\], but .* calls for \[99,60\]"),
        ({"num_hidden_layers": 2**31 - 1}, "it must be at most 4,096"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
    ],
)
def test_a_config_that_does_not_fit_is_named(edited, changes, message):
    with pytest.raises(ValueError, match=message):
        load_model(edited(**changes))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("family", ALL_FAMILIES)
@settings(max_examples=60)
@given(data=st.data())
def test_any_value_in_a_config_is_accepted_or_refused_clearly(tiny, family, data):
    config = json.loads((tiny(family) / "config.json").read_text())
    table = data.draw(st.sampled_from([config, config.get("rope_parameters", config)]))
    table[data.draw(st.sampled_from(sorted(table)))] = data.draw(JSON_VALUES)
    try:
        read_architecture(Settings(config, "config.json"))
    except (ValueError, NotImplementedError) as error:
        assert "config.json" in str(error)


def test_a_damaged_or_missing_config_is_named(edited):
    folder = edited()
    (folder / "config.json").write_text('{"model_type": "lla')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load_model(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load_model(folder)


def test_files_saved_on_windows_read_the_same(tiny, edited):
    folder = edited()
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    chat = [{"role": "user", "content": "sky"}]
    ours, clean = load_model(folder), load_model(tiny())
    assert ours.tokenizer.encode_chat(chat) == clean.tokenizer.encode_chat(chat)
    np.testing.assert_array_equal(ours.logits([1, 2]), clean.logits([1, 2]))


def test_integer_weights_are_refused(edited):
    folder = edited()
    weights = open_checkpoint(folder, mmap=False).load()
    save_checkpoint(folder, weights | {"model.norm.weight": np.ones(60, np.int8)})
    with pytest.raises(NotImplementedError, match=r"model\.norm\.weight .* is int8"):
        load_model(folder)


def test_a_device_that_cannot_be_honoured_is_refused(tiny):
    with pytest.raises(ValueError, match="'cuda:99' is not available"):
        load_model(tiny(), device="cuda:99")


def test_a_remote_model_is_fetched_once_with_progress(tiny, origin):
    shutil.copytree(tiny(), origin.bucket / "model")
    reports = []
    model = load_model(origin.s3("model"), progress=lambda *report: reports.append(report))
    np.testing.assert_array_equal(model.logits([1, 2]), load_model(tiny()).logits([1, 2]))
    assert model.tokenizer.encode("sky")
    deadline = time.monotonic() + 10
    while not (reports and reports[-1][0] == reports[-1][1]) and time.monotonic() < deadline:
        time.sleep(0.01)
    size = sum(array.nbytes for array in open_checkpoint(tiny()).values())
    assert reports[-1] == (size, size)

    origin.reset()
    load_model(origin.s3("model")).logits([1, 2])
    assert origin.stats()["bytes"] == 0


def test_weights_are_asked_for_in_order_and_only_when_their_layer_runs(tiny, monkeypatch):
    from millpond.engine.models._families._llama import Llama

    model, events = load_model(tiny()), []
    for name, weight in model._parameters.tensors.items():
        load = weight._load
        monkeypatch.setattr(weight, "_load", lambda n=name, load=load: events.append(n) or load())
    block = Llama.block
    monkeypatch.setattr(Llama, "block", lambda *a: (block(*a), events.append(f"ran {a[3]}"))[0])
    model.logits([1, 2])
    assert [each for each in events if each[:3] != "ran"] == list(model._parameters.tensors)
    assert events.index("ran 0") < events.index("model.layers.1.input_layernorm.weight")
