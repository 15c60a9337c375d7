"""torch.save files, read without torch and without running anything that they name."""

import argparse
import collections
import os
import pathlib
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import FormatError, Placeholder, open_checkpoint
from tests.support.checkpoint_files import (
    assert_same,
    random_tensors,
    torch_to_numpy,
    write_tar_torch,
)
from tests.tensor_io.checkpoints.damage import torch_pickle

ONES = torch.ones(2)


@pytest.fixture(params=["zip", "legacy", "protocol 5", "protocol 1"])
def reopened(request, tmp_path):
    options = {"legacy": {"_use_new_zipfile_serialization": False}, "zip": {}}
    options["protocol 1"] = options["legacy"] | {"pickle_protocol": 1}

    def save_and_open(value):
        torch.save(value, tmp_path / "file", **options.get(request.param, {"pickle_protocol": 5}))
        return open_checkpoint(tmp_path / "file")

    return save_and_open


def assert_tensors(checkpoint, expected):
    assert_same(checkpoint, {name: torch_to_numpy(tensor) for name, tensor in expected.items()})


def test_views_and_shared_storage(reopened):
    base = torch.arange(60.0).reshape(6, 10)
    wave = torch.complex(base, -base)
    tensors = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "stepped": base[1::2, 2::3],
        "expanded": base[2].expand(4, 10),
        "windows": base[0].unfold(0, 3, 1),
        "tail": torch.arange(9)[5:],
        "conjugate": wave.conj(),
        "negated": torch._neg_view(base),
        "parameter": torch.nn.Parameter(base.bfloat16().T),
    }
    checkpoint = reopened(tensors)
    assert_tensors(checkpoint, tensors)
    assert_tensors(checkpoint, checkpoint.load(framework="torch"))


def test_training_state_has_dotted_names_and_whole_values(reopened):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"state_dict": model.state_dict(), "optimizers": [optimizer.state_dict()]}
    checkpoint = reopened(state | {"step": 7, "hparams": {"lr": 0.1, "sizes": [3, 2]}})
    assert_tensors(
        checkpoint,
        {
            "state_dict.weight": model.weight,
            "state_dict.bias": model.bias,
            "optimizers.0.state.0.momentum_buffer": model.weight.grad,
            "optimizers.0.state.1.momentum_buffer": model.bias.grad,
        },
    )
    assert checkpoint.metadata == {
        "step": 7,
        "hparams": {"lr": 0.1, "sizes": [3, 2]},
        "optimizers.0.param_groups": optimizer.state_dict()["param_groups"],
    }


def test_common_objects_become_plain_values(reopened):
    metadata = reopened(
        {
            "args": argparse.Namespace(lr=0.5, root=pathlib.Path("/data/a")),
            "best": np.float64(0.25),
            "rng": np.arange(6, dtype=np.uint32).reshape(2, 3).T,
            "milestones": collections.Counter([30, 60]),
            "where": (torch.device("cpu", 0), torch.Size([2, 3])),
        }
    ).metadata
    assert metadata.pop("rng").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert metadata == {
        "args": {"lr": 0.5, "root": "/data/a"},
        "best": 0.25,
        "milestones": {30: 1, 60: 1},
        "where": ("cpu:0", (2, 3)),
    }


def test_bare_tensor_is_named_data(reopened):
    assert_tensors(reopened(ONES), {"data": ONES})


def test_whole_module_has_the_names_of_its_state_dict(reopened):
    shared = torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(2), torch.nn.ReLU(), shared)
    model.register_buffer("scratch", ONES, persistent=False)
    assert_tensors(reopened(model), model.state_dict())


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_nothing_is_called_and_the_tensors_beside_it_load(reopened, tmp_path):
    checkpoint = reopened({"w": ONES, "trap": Call(os.mkdir, str(tmp_path / "made"))})
    assert_tensors(checkpoint, {"w": ONES})
    trap = checkpoint.metadata["trap"]
    assert isinstance(trap, Placeholder)
    assert (trap.name, trap.args) == ("posix.mkdir", (str(tmp_path / "made"),))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "pickled",
    [b"cplanted\nf\n)R.", b"(iplanted\nf\n.", b"(cplanted\nf\no.", b"Vplanted\nVf\n\x93)\x81Nb."],
)
def test_no_opcode_imports_a_module(tmp_path, monkeypatch, pickled):
    (tmp_path / "planted.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert torch_pickle(pickled).metadata["data"].name == "planted.f"
    assert "planted" not in sys.modules


@pytest.mark.parametrize("name", ["torch\nSize.__init__", "torch._utils\n_rebuild_tensor_v9"])
def test_allowlist_matches_whole_names_only(name):
    assert isinstance(torch_pickle(f"c{name}\n)R.".encode()).metadata["data"], Placeholder)


def test_tensors_inside_unknown_and_circular_objects_load(reopened):
    holder = collections.UserDict(w=ONES)
    holder.parent = holder
    assert_tensors(reopened({"config": holder}), {"config.data.w": ONES})


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_meta_tensors_are_placeholders(reopened, caplog):
    checkpoint = reopened({"sparse": ONES.to_sparse(), "meta": ONES.to("meta"), "w": ONES})
    assert_tensors(checkpoint, {"w": ONES})
    assert "sparse" in checkpoint.metadata["sparse"].name
    assert "meta" in checkpoint.metadata["meta"].name
    assert "loads without sparse, meta" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_read_are_named_wherever_they_are(reopened, caplog):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.scale = ONES
    assert list(reopened({"w": weight, "deep": {"list": [1, ONES.to_sparse()]}})) == ["w"]
    assert "loads without w.scale, deep.list.1" in caplog.text


def test_dtensor_is_read_if_the_rank_has_all_of_it_and_is_named_if_not(tmp_path, caplog):
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, kinds = (
            DeviceMesh("cpu", [0, 1]),
            {"whole": Replicate(), "half": Shard(0), "term": Partial()},
        )
        state = {name: DTensor.from_local(ONES, mesh, [kind]) for name, kind in kinds.items()}
        torch.save(state | {"parameter": torch.nn.Parameter(state["whole"])}, tmp_path / "a.pt")
    finally:
        torch.distributed.destroy_process_group()
    assert_tensors(open_checkpoint(tmp_path / "a.pt"), {"whole": ONES, "parameter": ONES})
    assert "loads without half, term" in caplog.text


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_tensors_as_older_versions_and_other_devices_saved_them(reopened, tmp_path):
    from_numpy, numbers = torch._utils._rebuild_device_tensor_from_numpy, np.float32([[1.1, 2]]).T
    checkpoint = reopened(
        {
            "in_state": Reduced(torch.nn.Parameter, (), (ONES * 2, None, None, True, False)),
            "in_arguments": Reduced(torch.nn.Parameter, (ONES * 3, True)),
            "tpu": Reduced(from_numpy, (numbers, torch.bfloat16, "cpu", False)),
        }
    )
    assert_tensors(checkpoint, torch.load(tmp_path / "file", weights_only=False))


@pytest.mark.filterwarnings("ignore")
def test_first_tar_format(tmp_path):
    path = write_tar_torch(tmp_path, random_tensors() | {"steps": np.arange(3)})
    assert_tensors(open_checkpoint(path), torch.load(path, weights_only=False))


def test_axes_of_one_element_or_none_have_torchs_strides(reopened):
    tensors = {
        "a": torch.ones(1),
        "b": torch.ones(2, 1),
        "c": torch.ones(1, 3).T,
        "d": torch.ones(0, 2),
    }
    loaded = reopened(tensors).load(framework="torch")
    assert [it.stride() for it in loaded.values()] == [it.stride() for it in tensors.values()]


def test_tensor_with_attributes_loads(reopened):
    tensor = torch.ones(2)
    tensor.note = "kept by torch"
    assert_tensors(reopened({"w": tensor}), {"w": ONES})


def test_two_tensors_under_one_dotted_name_are_refused(reopened):
    with pytest.raises(FormatError, match=r"'a\.b'"):
        reopened({"a.b": ONES, "a": {"b": ONES + 1}})


def rezip(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (members | change).items():
            archive.writestr(name, data)


def test_recompressed_big_endian_file(tmp_path):
    torch.save({"w": torch.zeros(3)}, path := tmp_path / "a.pt")
    change = {"a/byteorder": b"big", "a/data/0": np.arange(3, dtype=">f4").tobytes()}
    rezip(path, change, zipfile.ZIP_DEFLATED)
    assert_tensors(open_checkpoint(path), {"w": torch.arange(3.0)})


def test_flipped_bit_in_the_pickle_fails_its_checksum(tmp_path):
    torch.save({"weight": ONES}, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(b"weight", b"veight"))
    with pytest.raises(FormatError, match="checksum"):
        open_checkpoint(path)


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False) | st.sets(st.integers(0, 9)) | st.just(frozenset("ab")),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(SCALARS, inner),
    max_leaves=10,
)


@settings(max_examples=40)
@given(value=VALUES)
def test_plain_values_are_what_pickle_would_give(value):
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        pickled = pickle.dumps({"once": value, "again": value}, protocol)
        assert torch_pickle(pickled).metadata == pickle.loads(pickled)
