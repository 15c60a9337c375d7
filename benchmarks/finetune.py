"""A LoRA step on SmolLM2-135M, 4 x 128 tokens, beside PEFT at its best: time and peak memory."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import medians, parse_arguments, report, run_python
from benchmarks.models import REPOSITORY, download_model

# The types of PEFT's model and of its adapter. The fastest counts for time, the leanest for memory.
PEER_DTYPES = {
    "float32 PEFT": ("float32", "float32"),
    "bfloat16 PEFT": ("bfloat16", "float32"),
    "all-bfloat16 PEFT": ("bfloat16", "bfloat16"),
}
LOSS_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}  # bfloat16 keeps 8 bits of a loss near 13

# Both sides: rank 8 on every projection, AdamW, clipping, no dropout. The first step is not timed.
SHARED = """
import json, sys, time
import numpy as np
folder, recomputes = sys.argv[1], sys.argv[2] == "True"
batches = np.random.default_rng(0).integers(49152, size=(3, 4, 129))

def measure(step):
    times, losses = [time.perf_counter()], []
    for ids in batches:
        losses.append(step(ids[:, :-1].copy(), ids[:, 1:].copy()))
        times.append(time.perf_counter())
    print(json.dumps({"seconds": (times[-1] - times[1]) / (len(times) - 2), "loss": losses[0]}))
"""

OURS = """
from millpond.engine.models import load_model
from millpond.engine.models._finetune._examples import Batch
from millpond.engine.models._finetune._recipe import Recipe
from millpond.engine.models._finetune._trainer import Trainer
trainer = Trainer(load_model(folder), Recipe(), total_steps=len(batches), recomputes=recomputes)
measure(lambda ids, labels: trainer.step(Batch(ids, labels)))
"""

PEER = """
import peft, torch, transformers
transformers.logging.disable_progress_bar()
dtype, adapter_dtype = sys.argv[3:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
if recomputes:
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
model = peft.get_peft_model(model, lora, autocast_adapter_dtype=adapter_dtype == "float32")
trained = [each for each in model.parameters() if each.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True)

def step(ids, labels):
    loss = torch.nn.functional.cross_entropy(
        model(torch.from_numpy(ids), use_cache=False).logits.flatten(0, 1),
        torch.from_numpy(labels).flatten(),
    )
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()

measure(step)
"""


def usable_peers() -> dict[str, tuple[str, str]]:
    """Without instructions for it, torch multiplies bfloat16 several times slower than float32."""
    has_bfloat16 = sys.platform != "linux" or "bf16" in Path("/proc/cpuinfo").read_text()
    return {name: it for name, it in PEER_DTYPES.items() if has_bfloat16 or it[0] == "float32"}


def compare(folder: Path, rounds: int, *, recomputes: bool) -> None:
    peers = usable_peers()
    programs = {"millpond": (OURS, ())} | {name: (PEER, it) for name, it in peers.items()}
    peaks_mb: dict[str, list[float]] = {name: [] for name in programs}
    losses = {}

    def seconds(name: str) -> float:
        program, dtypes = programs[name]
        finished = run_python("-c", SHARED + program, folder, recomputes, *dtypes)
        peaks_mb[name].append(finished.peak_bytes / 1e6)
        losses[name] = finished.result["loss"]
        return finished.result["seconds"]

    times = medians({name: partial(seconds, name) for name in programs}, rounds=rounds)
    for name, (dtype, _) in peers.items():
        if abs(losses[name] - losses["millpond"]) > LOSS_TOLERANCES[dtype]:
            sys.exit(f"the contenders disagree on the first loss: {losses}")
    what = "LoRA step, both recomputing" if recomputes else "LoRA step"
    least, most = (None, None) if recomputes else (1, 0.6)
    fastest = min(peers, key=times.__getitem__)
    report(f"{what}: times {fastest}'s speed", times[fastest] / times["millpond"], at_least=least)
    peaks = medians({f"{name} (MB)": peaks_mb[name].pop for name in programs}, rounds=rounds)
    leanest = min(peers, key=lambda name: peaks[f"{name} (MB)"])
    share = peaks["millpond (MB)"] / peaks[f"{leanest} (MB)"]
    report(f"{what}: share of {leanest}'s peak memory", share, at_most=most)


def main() -> None:
    arguments = parse_arguments(__doc__, ["lora", "recompute"])
    folder = download_model(REPOSITORY, arguments.data)
    for case in arguments.cases:
        compare(folder, arguments.rounds, recomputes=case == "recompute")


if __name__ == "__main__":
    main()
