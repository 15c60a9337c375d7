"""A LoRA step on SmolLM2-135M, 4 x 128 tokens, beside PEFT at its best: time and peak memory."""

import inspect
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import medians, parse_arguments, report, run_python
from benchmarks.models import REPOSITORY, download_model

# The types of PEFT's model and of its adapter. The fastest counts for time, the leanest for memory.
PEER_DTYPES = {
    "float32 PEFT": ("float32", "float32"),
    "bfloat16 PEFT": ("bfloat16", "float32"),
    "all-bfloat16 PEFT": ("bfloat16", "bfloat16"),
}
# bfloat16 keeps 8 bits of a loss near 13.
LOSS_TOLERANCES = {"float32": 1e-3, "full": 1e-3, "bfloat16": 0.1, "reduced": 0.1}
LEAST_SPEEDS = {"reduced": 1.5, "full": 1}
DRIFT_STEPS = 40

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
model = load_model(folder, precision=sys.argv[3])
trainer = Trainer(model, Recipe(), total_steps=len(batches), recomputes=recomputes)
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
    ours = {f"millpond, {it}": it for it in (["reduced"] if recomputes else ["reduced", "full"])}
    programs = {name: (OURS, (it,)) for name, it in ours.items()}
    programs |= {name: (PEER, it) for name, it in peers.items()}
    peaks_mb: dict[str, list[float]] = {name: [] for name in programs}
    losses = {}

    def seconds(name: str) -> float:
        program, options = programs[name]
        finished = run_python("-c", SHARED + program, folder, recomputes, *options)
        peaks_mb[name].append(finished.peak_bytes / 1e6)
        losses[name] = finished.result["loss"]
        return finished.result["seconds"]

    times = medians({name: partial(seconds, name) for name in programs}, rounds=rounds)
    for name, (_, (kind, *_)) in programs.items():
        if abs(losses[name] - losses["float32 PEFT"]) > LOSS_TOLERANCES[kind]:
            sys.exit(f"the contenders disagree on the first loss: {losses}")
    fastest = min(peers, key=times.__getitem__)
    what = {
        name: f"LoRA step in {it} precision{', both recomputing' * recomputes}"
        for name, it in ours.items()
    }
    for name, precision in ours.items():
        least = None if recomputes else LEAST_SPEEDS[precision]
        report(
            f"{what[name]}: times {fastest}'s speed", times[fastest] / times[name], at_least=least
        )
    peaks = medians({f"{name} (MB)": peaks_mb[name].pop for name in programs}, rounds=rounds)
    leanest = min(peers, key=lambda name: peaks[f"{name} (MB)"])
    for name in ours:
        share = peaks[f"{name} (MB)"] / peaks[f"{leanest} (MB)"]
        most = None if recomputes else 0.6
        report(f"{what[name]}: share of {leanest}'s peak memory", share, at_most=most)


def measure_drift(folder: Path) -> None:
    """The same run in both precisions: SmolLM2 learns to say what NumPy's functions do."""
    from millpond.engine.models import finetune

    with tempfile.TemporaryDirectory() as scratch:
        with (data := Path(scratch, "records.jsonl")).open("w") as file:
            for name in sorted(np.__all__):
                if inspect.isroutine(it := getattr(np, name)) and (text := inspect.getdoc(it)):
                    said = (part for part in text.split("\n\n") if not part.startswith(f"{name}("))
                    answer = " ".join(next(said, "").split())
                    print(
                        json.dumps({"question": f"What is np.{name}?", "answer": answer}), file=file
                    )
        options = {"data": data, "steps": DRIFT_STEPS, "hold_out": 16, "learning_rate": 1e-3}
        full, reduced = (
            finetune(folder, output=Path(scratch, it), precision=it, **options)
            for it in ("full", "reduced")
        )
    differences = np.abs(np.array(full.losses, float) - np.array(reduced.losses, float))
    report(
        f"Largest difference between the precisions' losses in {DRIFT_STEPS} steps",
        differences.max(),
    )
    report("Validation loss before training", full.validation_losses[0])
    report("Validation loss after, in full precision", full.validation_losses[DRIFT_STEPS])
    gap = abs(full.validation_losses[DRIFT_STEPS] - reduced.validation_losses[DRIFT_STEPS])
    report("Its difference from that in reduced precision", gap)


def main() -> None:
    arguments = parse_arguments(__doc__, ["lora", "recompute", "drift"])
    folder = download_model(REPOSITORY, arguments.data)
    for case in arguments.cases:
        if case == "drift":
            measure_drift(folder)
        else:
            compare(folder, arguments.rounds, recomputes=case == "recompute")


if __name__ == "__main__":
    main()
