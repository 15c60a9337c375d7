"""A LoRA step on SmolLM2-135M, 4 x 128 tokens in float32, beside PEFT: time and peak memory."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import medians, parse_arguments, report, run_python
from benchmarks.models import REPOSITORY, download_model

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
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
if recomputes:
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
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


def compare(folder: Path, rounds: int, *, recomputes: bool) -> None:
    programs = {"millpond": OURS, "PEFT": PEER}
    peaks_mb: dict[str, list[float]] = {name: [] for name in programs}
    losses = []

    def seconds(name: str) -> float:
        finished = run_python("-c", SHARED + programs[name], folder, recomputes)
        peaks_mb[name].append(finished.peak_bytes / 1e6)
        losses.append(finished.result["loss"])
        return finished.result["seconds"]

    times = medians({name: partial(seconds, name) for name in programs}, rounds=rounds)
    if max(losses) - min(losses) > 1e-3:
        sys.exit(f"the contenders disagree on the first loss: {losses}")
    what = "LoRA step, both recomputing" if recomputes else "LoRA step"
    least, most = (None, None) if recomputes else (1, 0.6)
    report(f"{what}: times PEFT's speed", times["PEFT"] / times["millpond"], at_least=least)
    peaks = medians({f"{name} (MB)": peaks_mb[name].pop for name in programs}, rounds=rounds)
    share = peaks["millpond (MB)"] / peaks["PEFT (MB)"]
    report(f"{what}: share of PEFT's peak memory", share, at_most=most)


def main() -> None:
    arguments = parse_arguments(__doc__, ["lora", "recompute"])
    folder = download_model(REPOSITORY, arguments.data)
    for case in arguments.cases:
        compare(folder, arguments.rounds, recomputes=case == "recompute")


if __name__ == "__main__":
    main()
