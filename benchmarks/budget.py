"""A 4 GB model in a 1 GB budget, beside accelerate's disk offload: logits, memory and speed."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.harness import Finished, medians, parse_arguments, report, run_python
from tests.support.store import LoopbackStore, serve

BUDGET_BYTES = 10**9
OVERHEAD_MB = 350
TOKENS = 6
SMALL_CACHE_BYTES = 2 * 10**9
KEEP_FREED_MEMORY = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**30))

# Llama 3.2 3B's layers, 18 of them, with weights of either sign between 1/128 and 1/64.
MAKE_MODEL = """
import json, pathlib, sys
import ml_dtypes, numpy as np
from safetensors.numpy import save_file
folder, random = pathlib.Path(sys.argv[1]), np.random.PCG64(0)
width, inner, keys, layers, vocabulary = 3072, 8192, 1024, 18, 32000

def weights(*shape):
    if len(shape) == 1:
        return np.ones(shape, ml_dtypes.bfloat16)
    bits = random.random_raw(shape[0] * shape[1] // 4).view(np.uint16)
    bits &= 0x807F
    bits |= 0x3C00
    return bits.view(ml_dtypes.bfloat16).reshape(shape)

layer = {
    "input_layernorm": (width,), "post_attention_layernorm": (width,),
    "self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width),
    "self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width),
    "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner),
}
shards = [
    {f"model.layers.{n}.{name}": shape for n in range(at, at + 3) for name, shape in layer.items()}
    for at in range(0, layers, 3)
]
table = (vocabulary, width)
shards.append({"model.embed_tokens": table, "model.norm": (width,), "lm_head": table})
folder.mkdir(parents=True, exist_ok=True)
homes = {}
for number, shapes in enumerate(shards, 1):
    name = f"model-{number:05}-of-{len(shards):05}.safetensors"
    tensors = {f"{key}.weight": weights(*shape) for key, shape in shapes.items()}
    save_file(tensors, folder / name, metadata={"format": "pt"})
    homes |= dict.fromkeys(tensors, name)
index = {"metadata": {}, "weight_map": homes}
(folder / "model.safetensors.index.json").write_text(json.dumps(index))
(folder / "config.json").write_text(json.dumps({
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16",
    "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers,
    "num_attention_heads": 24, "num_key_value_heads": 8, "vocab_size": vocabulary,
    "tie_word_embeddings": False,
}))
"""

# Arguments: the model, the budget (0 for none), how many tokens to time, and any folder whose files
# are to leave the page cache before each token. The first two tokens are not timed on either side:
# one reads the prompt, and the next sets decoding up.
SHARED = """
import hashlib, json, os, pathlib, sys, time
source, budget, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) + 2
prompt = [1, 500, 9000, 31000]

def evict():
    for file in (it for top in sys.argv[4:] for it in pathlib.Path(top).rglob("*") if it.is_file()):
        with open(file) as opened:  # what a process has in its memory stays
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

def measure(tokens):
    seconds, started = [], time.perf_counter()
    for _ in tokens:
        seconds.append(time.perf_counter() - started)
        if 2 <= len(seconds) < count:
            evict()
        started = time.perf_counter()
    print(json.dumps({"tokens_per_second": (count - 2) / sum(seconds[2:])}))
"""

OURS = """
from millpond.engine.models import load_model
model = load_model(source, memory_budget=budget or None)
measure(model.generate(prompt, count, stop_tokens=()))
"""

LOGITS = """
import numpy as np
from millpond.engine.models import load_model
logits = load_model(source, memory_budget=budget or None).logits(prompt)
assert np.isfinite(logits).all() and logits.std() > 0.1
print(json.dumps(hashlib.sha256(logits).hexdigest()))
"""

TRAINING = """
import numpy as np
from millpond.engine.models import load_model
from millpond.engine.models._finetune._examples import Batch
from millpond.engine.models._finetune._recipe import Recipe
from millpond.engine.models._finetune._trainer import Trainer
trainer = Trainer(load_model(source, memory_budget=budget), Recipe(), total_steps=1)
ids, started = np.random.default_rng(0).integers(32000, size=(1, 129)), time.perf_counter()
trainer.step(Batch(ids[:, :-1], ids[:, 1:]))
print(time.perf_counter() - started)
"""

# Its fastest settings: the weights' own type, in which it maps them from their files with no copy;
# no oneDNN, which nearly halves the speed of these one-row products; and KEEP_FREED_MEMORY.
PEER = """
import inspect, tempfile, torch, transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.backends.mkldnn.enabled = False

@torch.inference_mode()
def generate():  # a bare loop, without generate()'s bookkeeping
    ids, cache = torch.tensor([prompt]), None
    is_new = "cache" in inspect.signature(type(model).forward).parameters
    keyword = "cache" if is_new else "past_key_values"
    for _ in range(count):
        result = model(ids, use_cache=True, logits_to_keep=1, **{keyword: cache})
        ids, cache = result.logits.argmax(-1), getattr(result, keyword)
        yield ids

with tempfile.TemporaryDirectory() as offload:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, device_map="auto", max_memory={"cpu": budget},
        offload_folder=offload,
    )
    measure(generate())
"""


def make_model(data: Path) -> Path:
    folder = data / "budget" / "bucket" / "model"
    if not (folder / "config.json").exists():
        run_python("-c", MAKE_MODEL, folder)
    return folder


def run(
    program: str,
    source: object,
    *,
    budget: int = BUDGET_BYTES,
    tokens: int = TOKENS,
    evicted: Sequence[Path] = (),
    **settings: object,
) -> Finished:
    environment = {f"MILLPOND_{name.upper()}": str(value) for name, value in settings.items()}
    environment |= KEEP_FREED_MEMORY if program is PEER else {}
    arguments = source, budget, tokens, *evicted
    return run_python("-c", SHARED + program, *arguments, environment=environment)


def check_logits(folder: Path, url: str, cache: Path) -> None:
    resident = run(LOGITS, folder, budget=0).result
    for place, source in (("a local folder", folder), ("a URL", url)):
        finished = run(LOGITS, source, cache_dir=cache)
        if finished.result != resident:
            sys.exit(f"the logits from {place} differ from a resident run's")
        report_overhead(
            f"The resident run's logits, bit for bit, from {place}", finished.peak_bytes
        )


def compare(
    starts: Mapping[str, Callable[[], Finished]], rounds: int
) -> tuple[dict[str, float], dict[str, int]]:
    """Each contender's median tokens per second, and its highest peak."""
    peaks = dict.fromkeys(starts, 0)

    def rate(name: str) -> float:
        finished = starts[name]()
        peaks[name] = max(peaks[name], finished.peak_bytes)
        return finished.result["tokens_per_second"]

    return medians({name: partial(rate, name) for name in starts}, rounds=rounds), peaks


def decode_from_page_cache(folder: Path, url: str, cache: Path, rounds: int) -> None:
    run("evict()", folder, evicted=[folder])
    run(LOGITS, folder)  # back in huge pages, which are the fastest for both sides
    run(LOGITS, url, cache_dir=cache)
    starts = {
        "local": lambda: run(OURS, folder),
        "cached URL": lambda: run(OURS, url, cache_dir=cache),
        "resident": lambda: run(OURS, folder, budget=0),
        "accelerate": lambda: run(PEER, folder),
    }
    rates, peaks = compare(starts, rounds)
    for name in ("local", "cached URL"):
        what = f"Decoding from the page cache, {name}"
        report(f"{what}: times accelerate", rates[name] / rates["accelerate"], at_least=3)
        report_overhead(what, peaks[name])
    report("Decoding with no budget: times accelerate", rates["resident"] / rates["accelerate"])
    report("Decoding, accelerate: peak MB over the budget", overhead_mb(peaks["accelerate"]))


def decode_from_disk(folder: Path, rounds: int) -> None:
    """As on a machine that has no memory to spare for the page cache."""
    starts = {
        name: partial(run, program, folder, tokens=3, evicted=[folder])
        for name, program in (("local", OURS), ("accelerate", PEER))
    }
    rates, peaks = compare(starts, rounds)
    report("Decoding from disk: times accelerate", rates["local"] / rates["accelerate"], at_least=3)
    report_overhead("Decoding from disk", peaks["local"])


def train(folder: Path) -> None:
    finished = run(TRAINING, folder)
    report("A LoRA step on 128 tokens: seconds", finished.result)
    report_overhead("A LoRA step on 128 tokens", finished.peak_bytes)


def stream_from_store(folder: Path, store: LoopbackStore, cache: Path) -> None:
    """With a cache of half the model, each pass must fetch what neither it nor memory holds."""
    store.reset()
    model_bytes = sum(file.stat().st_size for file in folder.iterdir())
    finished = run(
        OURS, store.http("model"), tokens=2, cache_dir=cache, disk_bytes=SMALL_CACHE_BYTES
    )
    later_passes = (store.stats()["bytes"] - model_bytes) / 3
    report("Small cache: tokens per second", finished.result["tokens_per_second"])
    report("Small cache: share of the model fetched for each token", later_passes / model_bytes)
    report_overhead("Small cache", finished.peak_bytes)


def overhead_mb(peak_bytes: int) -> float:
    return (peak_bytes - BUDGET_BYTES) / 1e6


def report_overhead(what: str, peak_bytes: int) -> None:
    report(f"{what}: peak MB over the budget", overhead_mb(peak_bytes), at_most=OVERHEAD_MB)


def main() -> None:
    arguments = parse_arguments(__doc__, ["disk", "logits", "decoding", "training", "small-cache"])
    folder = make_model(arguments.data)
    cache = Path(tempfile.mkdtemp(prefix="cache-", dir=arguments.data))
    try:
        with serve(folder.parent.parent) as store:
            if "disk" in arguments.cases:
                decode_from_disk(folder, arguments.rounds)
            if "logits" in arguments.cases:
                check_logits(folder, store.http("model"), cache)
            if "decoding" in arguments.cases:
                decode_from_page_cache(folder, store.http("model"), cache, arguments.rounds)
            if "training" in arguments.cases:
                train(folder)
            if "small-cache" in arguments.cases:
                shutil.rmtree(cache)
                stream_from_store(folder, store, cache)
    finally:
        shutil.rmtree(cache, ignore_errors=True)


if __name__ == "__main__":
    main()
