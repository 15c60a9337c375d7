import json

import numpy as np
import torch

from tests.support.checkpoint_files import random_tensors, write_gguf, write_sharded


def test_table_has_names_types_shapes_totals_and_metadata(millpond, tmp_path):
    tensors = {"norm": np.ones(64, np.float32), "q\x1b[2J": np.zeros((100, 68), np.uint8)}
    result = millpond("inspect", write_gguf(tmp_path, tensors, quantization="Q8_0"))
    assert [line.split() for line in result.stdout.splitlines()] == [
        line.split()
        for line in [
            "name dtype shape size",
            "norm float32 [64] 256 B",
            r"q\x1b[2J Q8_0 [100, 64] 6.8 kB",
            "",
            "metadata value",
            "general.architecture llama",
            "",
            "gguf: 2 tensors, 6,464 parameters, 7.1 kB (Q8_0 6.8 kB, float32 256 B)",
        ]
    ]


def test_json_comes_from_the_headers_alone(millpond, origin, tmp_path):
    write_sharded(origin.bucket, random_tensors(4, (256, 256)))
    (tmp_path / "small.toml").write_text('block_size = "16KiB"')
    result = millpond("inspect", origin.http(), "--json", "--config", tmp_path / "small.toml")
    summary = json.loads(result.stdout)
    assert (summary["parameters"], summary["bytes"]) == (2**18, 2**20)
    assert summary["tensors"]["layer03.weight"]["shape"] == [256, 256]
    assert origin.stats()["bytes"] < 3 * 2**14


def test_json_is_strict_whatever_the_metadata(millpond, tmp_path):
    values = {"loss": float("inf"), "raw": b"\xff", "by_pair": {(1, 2): {3}}, "hook": print}
    torch.save(values, tmp_path / "a.pt")
    assert json.loads(millpond("inspect", tmp_path / "a.pt", "--json").stdout)["metadata"] == {
        "loss": "inf",
        "raw": "\\xff",
        "by_pair": {"[1, 2]": [3]},
        "hook": "<builtins.print>",
    }


def test_mistyped_url_missing_shard_and_truncated_file_give_one_line(millpond, tmp_path):
    write_sharded(tmp_path, random_tensors())
    first, second = sorted(tmp_path.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-1])
    second.unlink()
    causes = {tmp_path / "typo": "does not exist", tmp_path: "is missing", first: "a truncated"}
    for url, cause in causes.items():
        result = millpond("inspect", url)
        (line,) = result.stderr.splitlines()
        assert (result.returncode, result.stdout, cause in line) == (1, "", True)
