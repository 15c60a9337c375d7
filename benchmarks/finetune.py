"""A LoRA step on SmolLM2-135M, 4 x 128 tokens in float32, beside PEFT: time and peak memory."""

import statistics
import sys

from benchmarks.harness import medians, parse_arguments, report, run_python
from benchmarks.models import REPOSITORY, download_model

# Both sides: rank 8 on every projection, AdamW, clipping, no dropout. The first step is not timed.
SHARED = """
import json, sys, time
import numpy as np
folder = sys.argv[1]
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
trainer = Trainer(load_model(folder), Recipe(), total_steps=len(batches))
measure(lambda ids, labels: trainer.step(Batch(ids, labels)))
"""

PEER = """
import peft, torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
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


def main() -> None:
    arguments = parse_arguments(__doc__, ["lora"])
    folder = download_model(REPOSITORY, arguments.data)
    peaks: dict[str, list[int]] = {OURS: [], PEER: []}
    losses = []

    def seconds(program: str) -> float:
        finished = run_python("-c", SHARED + program, folder)
        peaks[program].append(finished.peak_bytes)
        losses.append(finished.result["loss"])
        return finished.result["seconds"]

    contenders = {"millpond": lambda: seconds(OURS), "PEFT": lambda: seconds(PEER)}
    times = medians(contenders, rounds=arguments.rounds)
    if max(losses) - min(losses) > 1e-3:
        sys.exit(f"the contenders disagree on the first loss: {losses}")
    our_peak, peer_peak = (statistics.median(peaks[program]) / 1e6 for program in (OURS, PEER))
    print(f"  peak MB: millpond {our_peak:.0f}, PEFT {peer_peak:.0f}")
    report("LoRA step: times faster", times["PEFT"] / times["millpond"], at_least=1)
    report("LoRA step: share of PEFT's peak memory", our_peak / peer_peak, at_most=0.6)


if __name__ == "__main__":
    main()
