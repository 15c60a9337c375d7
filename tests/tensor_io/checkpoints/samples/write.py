"""Writes the samples beside this file, with libraries too heavy for the test extra.

    pip install onnx flax orbax-checkpoint keras diffusers transformers torch
    python tests/tensor_io/checkpoints/samples/write.py onnx flax orbax keras diffusers

Each archive has a folder for every sample, and `expected.json` with the tensors that the library
itself reads back from it.
"""

import json
import os
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import ml_dtypes
import numpy as np

os.environ.update(KERAS_BACKEND="jax", XLA_FLAGS="--xla_force_host_platform_device_count=4")
RANDOM = np.random.default_rng(0)


def values(*shape, dtype="float32"):
    return (RANDOM.standard_normal(shape) * 50).astype(dtype)


def arrays_in(tree):
    import jax

    def plain(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return {
        jax.tree_util.keystr(path, simple=True, separator="."): plain(leaf)
        for path, leaf in jax.tree_util.tree_leaves_with_path(tree)
        if isinstance(leaf, np.ndarray | jax.Array)
    }


def write_onnx(root):
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    def model():
        tensors = [
            numpy_helper.from_array(values(6, 8), "layer[0].weight"),
            numpy_helper.from_array(values(), "scalar"),
            numpy_helper.from_array(values(0, 3), "empty"),
            helper.make_tensor("words", TensorProto.STRING, [2], [b"a", "é".encode()]),
        ]
        for name, code in TensorProto.DataType.items():
            if name not in ("UNDEFINED", "STRING"):
                dtype = helper.tensor_dtype_to_np_dtype(code)
                numbers = np.array([[1, 0, -1], [-2, 1, 1], [0, 1, -1]])
                numbers = abs(numbers) + 1 if "UINT" in name or "E8M0" in name else numbers
                array = numbers.astype(dtype)
                tensors.append(numpy_helper.from_array(array, f"raw.{name}"))
                tensors.append(helper.make_tensor(f"typed.{name}", code, array.shape, array))
        branches = {
            f"{side}_branch": helper.make_graph(
                [], side, [], [], [numpy_helper.from_array(values(2, 3), f"{side}.weight")]
            )
            for side in ("then", "else")
        }
        nodes = [
            helper.make_node("Constant", [], ["table"], value=numpy_helper.from_array(values(5))),
            helper.make_node("If", ["raw.BOOL"], ["out"], **branches),
        ]
        made = helper.make_model(helper.make_graph(nodes, "net", [], [], tensors))
        made.producer_name = "sample"
        helper.set_model_props(made, {"labels": "cat,dog"})
        return made

    outside = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    for name, options in {
        "inline": {},
        "external": outside | {"location": "model.onnx_data"},
        "file_each": outside | {"all_tensors_to_one_file": False, "size_threshold": 100},
    }.items():
        (root / name).mkdir()
        onnx.save(model(), root / name / "model.onnx", **options)
        graph = onnx.load(root / name / "model.onnx").graph
        constant, choice = graph.node
        stored = [*graph.initializer, *(it.g.initializer[0] for it in choice.attribute)]
        found = {it.name: it for it in stored if it.name != "words"}
        found["table"] = constant.attribute[0].t
        yield name, {key: numpy_helper.to_array(it) for key, it in found.items()}


def write_flax(root):
    from flax import serialization

    state = {
        "params": {"Dense_0": {"kernel": values(12, 8), "bias": values(8, dtype="bfloat16")}},
        "opt_state": ({"count": np.array(3, np.int32), "mu": values(0, 2)}, {}),
        "step": 70000,
        "notes": {"name": "é", "lr": 0.5, "best": np.float32(2), "z": 1j, "no": None, "low": -200},
    }
    for name, chunk_bytes in {"plain": 2**30, "chunked": 28}.items():
        serialization.MAX_CHUNK_SIZE = chunk_bytes
        (root / name).mkdir()
        (root / name / "flax_model.msgpack").write_bytes(data := serialization.to_bytes(state))
        yield name, arrays_in(serialization.msgpack_restore(data))


def write_orbax(root):
    import jax
    import orbax.checkpoint as ocp
    import tensorstore
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    grid = NamedSharding(
        Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), PartitionSpec("x", "y")
    )
    state = {
        "params": {
            "tiles": jax.device_put(values(32, 48), grid),
            "bias": jax.numpy.asarray(values(8, dtype="bfloat16")),
            "zeros": jax.numpy.zeros((4, 4)),
        },
        "opt": [{"count": np.array(3, np.int32), "mask": values(5) > 0}, None, {}],
        "key": jax.random.key(7),
        "step": 12,
        "lr": 0.5,
        "name": "tiny",
    }
    for name, options in {
        "ocdbt": {},
        "ocdbt_zarr3": {"use_zarr3": True},
        "files": {"use_ocdbt": False},
        "files_zarr3": {"use_ocdbt": False, "use_zarr3": True},
        "uncompressed": {"use_compression": False},
    }.items():
        checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
        checkpointer.save(root / name, state)
        yield name, arrays_in(checkpointer.restore(root / name))

    with ocp.CheckpointManager(root / "one_item") as manager:
        manager.save(5, args=ocp.args.StandardSave(state["params"]))
        manager.wait_until_finished()
        yield "one_item/5", arrays_in(manager.restore(5))
    with ocp.CheckpointManager(root / "items") as manager:
        trees = {key: ocp.args.PyTreeSave(state[key]) for key in ("params", "opt")}
        manager.save(5, args=ocp.args.Composite(**trees, config=ocp.args.JsonSave({"width": 48})))
        manager.wait_until_finished()
        yield "items/5", arrays_in(dict(manager.restore(5).items()))

    # The same keys in a tree of several levels, as a model of very many arrays has.
    def database(name, **config):
        spec = {"driver": "ocdbt", "base": f"file://{root / name}/", "config": config}
        return tensorstore.KvStore.open(spec).result()

    flat, deep = database("ocdbt"), database("deep", max_decoded_node_bytes=150)
    with tensorstore.Transaction() as transaction:
        for key in flat.list().result():
            deep.with_transaction(transaction)[key] = flat[key]
    deep[b"later"] = b"a second version"
    for file in ("_METADATA", "_sharding", "_strings.json"):
        (root / "deep" / file).write_bytes((root / "ocdbt" / file).read_bytes())
    yield "deep", arrays_in(ocp.PyTreeCheckpointer().restore(root / "deep"))


def write_keras(root):
    import h5py
    import keras

    def datasets(*files):
        found = {}

        def add(name, item):
            if isinstance(item, h5py.Dataset):
                found[name] = item[()].view(item.attrs.get("dtype", item.dtype))

        for file in files:
            with h5py.File(file) as opened:
                opened.visititems(add)
        assert sorted(it.tobytes() for it in found.values()) == sorted(
            it.tobytes() for it in model.get_weights()
        )
        return found

    layers = [keras.Input([4]), keras.layers.Dense(8), keras.layers.Dense(6)]
    model = keras.Sequential(layers)
    for name in ("legacy", "archive", "weights", "sharded"):
        (root / name).mkdir()
    model.save(root / "legacy/model.h5")
    yield "legacy", datasets(root / "legacy/model.h5")
    model.add(keras.layers.Dense(2, dtype="bfloat16"))
    model.save(root / "archive/model.keras")
    with zipfile.ZipFile(root / "archive/model.keras") as archive:
        yield "archive", datasets(archive.open("model.weights.h5"))
    model.save_weights(root / "weights/model.weights.h5")
    yield "weights", datasets(root / "weights/model.weights.h5")
    model.save_weights(root / "sharded/model.weights.json", max_shard_size=200 / 2**30)
    yield "sharded", datasets(*(root / "sharded").glob("*.h5"))


def write_diffusers(root):
    import diffusers
    import torch

    blocks = {"block_out_channels": [2], "norm_num_groups": 1, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        mid_block_type=None,
        **blocks,
    )
    pipeline = diffusers.LDMPipeline(diffusers.VQModel(**blocks), unet, diffusers.DDIMScheduler())
    pipeline.save_pretrained(root / "pipeline")
    pipeline.to(torch.float16).save_pretrained(
        root / "pipeline", variant="fp16", max_shard_size=1500
    )
    for variant, dtype in {None: torch.float32, "fp16": torch.float16}.items():
        loaded = diffusers.LDMPipeline.from_pretrained(
            root / "pipeline", variant=variant, torch_dtype=dtype
        )
        parts = torch.nn.ModuleDict({"unet": loaded.unet, "vqvae": loaded.vqvae})
        yield variant or "pipeline", {key: it.numpy() for key, it in parts.state_dict().items()}


def write(library):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        expected = {
            sample: {
                name: [it.dtype.name, it.shape, np.asarray(it).tobytes().hex()]
                for name, it in tensors.items()
            }
            for sample, tensors in globals()[f"write_{library}"](root)
        }
        (root / "expected.json").write_text(json.dumps(expected))
        path = Path(__file__).with_name(f"{library}.zip")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            package = library.replace("orbax", "orbax-checkpoint")
            archive.comment = f"{package} {version(package)}".encode()
            for file in sorted(filter(Path.is_file, root.rglob("*"))):
                archive.write(file, file.relative_to(root))


if __name__ == "__main__":
    assert np.dtype("bfloat16") == ml_dtypes.bfloat16
    for library in sys.argv[1:]:
        write(library)
