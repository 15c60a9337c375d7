"""Models generate and train on a GPU as they do in transformers and on the CPU."""

import functools
import gc
import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from benchmarks import gpu as benchmark
from millpond.cli._app import build_app
from millpond.engine.models import load_model
from tests.engine.models.families.forms import as_fp8, as_mxfp4, rewrite
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import (
    DENSE_FAMILIES,
    EXPERT_FAMILIES,
    reference_model,
    save_tiny_model,
)

PROMPT = list(range(5, 45, 2))
_WHOLE_PIECES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family, dtype="float32"):
        sizes = _WHOLE_PIECES if dtype == "bfloat16" or family == "llama" else {}
        if family == "phi3":
            sizes = sizes | {
                "hidden_size": 80,
                "num_attention_heads": 8,
            }  # for its rotation's sizes
        if family == "qwen3_5":
            sizes = sizes | {"linear_value_head_dim": 8}
        return save_tiny_model(tmp_path_factory.mktemp(family), family, dtype=dtype, **sizes)

    return save


def command(*arguments):
    result = CliRunner().invoke(
        build_app(), [*map(str, arguments), "--json"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def generate(model, count=6):
    return list(model.generate(PROMPT, count, stop_tokens=()))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", "bfloat16"),
        ("gpt2", "float32"),
        ("mistral", "float16"),
        ("qwen2", "float32"),
        *((family, "bfloat16") for family in (*DENSE_FAMILIES, *EXPERT_FAMILIES)),
    ],
)
def test_logits_and_greedy_tokens_are_those_of_transformers(gpu, saved, family, dtype):
    model = load_model(saved(family, dtype), device=gpu)
    tokens = generate(model, 8)
    with torch.no_grad():
        ids = PROMPT + tokens[:-1]
        expected = reference_model(saved(family, dtype))(torch.tensor([ids])).logits[0].numpy()

    assert tokens == expected[len(PROMPT) - 1 :].argmax(-1).tolist()
    np.testing.assert_allclose(model.logits(ids), expected, atol=1e-4)


def test_a_decode_step_is_one_graph_with_ten_kernels_a_layer(emulator, saved):
    tokens = load_model(saved("llama", "bfloat16"), device="cuda").generate(PROMPT, stop_tokens=())
    for _ in range(3):
        next(tokens)
    emulator.counts.clear()
    next(tokens)

    counts = emulator.counts
    assert (counts["graphs"], counts["products"], counts["downloads"]) == (1, 0, 1)
    assert counts["launches"] == 1  # which copies the logits out of the plan
    assert sum(count for name, count in counts.items() if "replayed" in name) == 2 * 10 + 3


@pytest.mark.parametrize("family", [*DENSE_FAMILIES, *EXPERT_FAMILIES])
def test_the_host_has_no_part_in_a_decode_step_of_any_family(emulator, saved, family):
    tokens = load_model(saved(family, "bfloat16"), device="cuda").generate(PROMPT, stop_tokens=())
    for _ in range(3):
        next(tokens)
    emulator.counts.clear()
    next(tokens)
    assert (
        emulator.counts["graphs"],
        emulator.counts["products"],
        emulator.counts["downloads"],
    ) == (1, 0, 1)


def test_quantized_weights_and_batches_match_the_cpu(gpu, saved, tmp_path):
    write_gguf(tmp_path / "model.gguf", saved("llama"), "Q4_0")
    prompts = [PROMPT, PROMPT[:3], PROMPT[5:]]
    for url in (tmp_path / "model.gguf", saved("llama")):
        found, expected = (
            load_model(url, device=device).generate_batch(prompts, 4) for device in (gpu, "cpu")
        )
        assert list(found) == list(expected)


def test_experts_with_scales_apart_match_the_cpu(gpu, saved, tmp_path):
    blocks = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    for family, change, config in [
        ("qwen3_moe", lambda tensors: as_fp8(tensors, (16, 32), "_scale_inv")[0], blocks),
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
    ]:
        source = saved(family, "bfloat16")
        folder = rewrite(tmp_path / family, change, source=source, quantization_config=config)
        found, expected = (load_model(folder, device=device) for device in (gpu, "cpu"))
        assert generate(found, 3) == generate(expected, 3)
        np.testing.assert_allclose(found.logits(PROMPT), expected.logits(PROMPT), atol=1e-3)


def test_a_memory_budget_is_refused(gpu, saved):
    with pytest.raises(NotImplementedError, match="to the CPU only, not to cuda:0"):
        load_model(saved("llama"), device=gpu, memory_budget="1GB")


def test_run_takes_a_device(emulator, saved):
    arguments = "run", saved("llama"), "--prompt", "Why?", "--max-tokens", 4
    assert command(*arguments, "--device", "cuda:1")["text"] == command(*arguments)["text"]
    assert emulator.counts["graphs"]


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", []), ("gpt2", ["--full", "--recompute"]), ("gpt_oss", []), ("qwen3_5", [])],
)
def test_finetuning_and_resuming_match_the_cpu(gpu, saved, tmp_path, family, options):
    data = tmp_path / "texts.jsonl"
    data.write_text("".join(json.dumps({"text": "sky? " * n}) + "\n" for n in range(2, 8)))
    results = {}
    for device in (gpu, "cpu"):
        output = tmp_path / device.replace(":", "")
        for steps in (2, 3):
            report = command(
                *("finetune", saved(family), "--data", data, "--output", output, *options),
                *("--device", device, "--steps", steps, "--batch-size", 2),
                *("--learning-rate", 0.003, "--schedule", "constant"),
            )
        trained = load_model(output) if options else load_model(saved(family), adapter=output)
        results[device] = report["losses"], trained.logits(PROMPT)

    assert results[gpu][0] == pytest.approx(results["cpu"][0], abs=1e-4)
    np.testing.assert_allclose(results[gpu][1], results["cpu"][1], atol=2e-3)
    assert abs(results[gpu][1] - load_model(saved(family)).logits(PROMPT)).max() > 0.1


def test_a_model_too_large_for_the_gpu_is_refused_when_it_opens(emulator, saved, monkeypatch):
    gc.collect()
    monkeypatch.setattr(emulator, "capacity_bytes", emulator.machine.used_bytes[0] + 100_000)
    with pytest.raises(MemoryError, match=r"cuda:0 is full: .* needed, and 100,000 of its"):
        load_model(saved("llama"), device="cuda:0")


def test_the_benchmark_of_formats_runs_and_checks_each_product(emulator, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "FORMAT_STACK", (2, 256))
    monkeypatch.setattr(benchmark, "FORMAT_REPEATS", 1)
    monkeypatch.setattr(benchmark, "ENCODINGS", ["Q3_K"])
    benchmark.measure_formats(rounds=1)
    assert capsys.readouterr().out.count("GB/s of weights read") == 5
