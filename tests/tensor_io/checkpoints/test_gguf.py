"""GGUF files, against the gguf package."""

import struct

import gguf
import numpy as np
import pytest

from millpond.tensor_io import FormatError, open_checkpoint
from tests.support.checkpoint_files import assert_same, random_tensors, write_gguf

DECODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
DECODED += ["IQ4_NL", "IQ4_XS", "TQ2_0", "MXFP4"]
UNDECODED = ["Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ3_S", "IQ2_S", "IQ1_M", "TQ1_0"]


def random_blocks(folder, quantization):
    kind = gguf.GGMLQuantizationType[quantization]
    shape = gguf.quant_shape_to_byte_shape((300, 512), kind)
    packed = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return packed, open_checkpoint(write_gguf(folder, {"w": packed}, quantization=quantization))


@pytest.mark.parametrize("quantization", DECODED)
def test_dequantized_values_equal_the_references(tmp_path, quantization):
    packed, checkpoint = random_blocks(tmp_path, quantization)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(packed, gguf.GGMLQuantizationType[quantization])
    np.testing.assert_array_equal(checkpoint["w"], expected, strict=True)
    np.testing.assert_array_equal(checkpoint.slice("w")[3:9, 33:300:7], expected[3:9, 33:300:7])
    spec = checkpoint.specs["w"]
    assert (spec.dtype, spec.shape) == (np.float32, (300, 512))
    assert (spec.quantization, spec.stored_bytes) == (quantization, packed.nbytes)


@pytest.mark.parametrize("quantization", UNDECODED)
def test_other_quantizations_are_listed_and_give_their_stored_bytes(tmp_path, quantization):
    packed, checkpoint = random_blocks(tmp_path, quantization)
    assert_same(checkpoint.load(dequantize=False), {"w": packed})
    with pytest.raises(NotImplementedError, match=f"'w'.*{quantization}"):
        checkpoint["w"]


def test_keys_are_metadata_and_alignment_is_honoured(tmp_path):
    values = {"tokens": ["▁a", ""] * 40_000, "scores": [0.5, -1.0], "nested": [[1, 2], [3]]}

    def add_keys(writer):
        writer.add_custom_alignment(256)
        writer.add_bool("flag", True)
        writer.add_int64("large", -(2**40))
        for key, value in values.items():
            writer.add_array(key, value)

    tensors = random_tensors(3, (3, 5))
    checkpoint = open_checkpoint(write_gguf(tmp_path, tensors, add_keys=add_keys))
    assert_same(checkpoint, tensors)
    general = {"general.architecture": "llama", "general.alignment": 256}
    assert checkpoint.metadata == values | general | {"flag": True, "large": -(2**40)}


def test_split_file_opens_whole_from_its_first_part(tmp_path):
    write_gguf(tmp_path, tensors := random_tensors(5), split_max_tensors=2)
    assert_same(open_checkpoint(tmp_path / "model-00001-of-00003.gguf"), tensors)
    assert_same(open_checkpoint(tmp_path), tensors)


def test_big_endian_file_is_refused_as_such(tmp_path):
    with pytest.raises(FormatError, match="big-endian"):
        open_checkpoint(write_gguf(tmp_path, random_tensors(), endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(("code", "name", "size"), [(42, "Q2_0", 18), (43, "F8_E4M3", 64)])
def test_newest_types_are_listed_with_their_stored_bytes(tmp_path, code, name, size):
    header = struct.pack("<4sIQQQ1sIQIQ", b"GGUF", 3, 1, 0, 1, b"w", 1, 64, code, 0)
    (tmp_path / "a.gguf").write_bytes(header.ljust(64, b"\0") + bytes(range(64)))
    checkpoint = open_checkpoint(tmp_path / "a.gguf")
    assert checkpoint.specs["w"].quantization == name
    assert checkpoint.load(dequantize=False)["w"].tolist() == list(range(size))
