"""Train a small PyTorch classifier from remote shards, and resume it exactly.

    python examples/write_shards.py blobs    # then copy the folder to a store, or use it as it is
    python examples/train_from_shards.py "s3://bucket/blobs/*.tar" --checkpoint run.pt
    torchrun --nproc-per-node=2 examples/train_from_shards.py "s3://bucket/blobs/*.tar"

A run that was stopped goes on from its checkpoint, with any number of ranks and workers.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from millpond.tensor_io import open_dataset

SAVE_EVERY_STEPS = 10


def decode(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    return np.frombuffer(sample["f32"], "<f4").copy(), int(sample["cls"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the shards")
    parser.add_argument("--index", help="from `millpond index`; saves each host a scan")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--stop-after", type=int, help="stop after this many steps")
    return parser.parse_args()


def train(arguments: argparse.Namespace, rank: int, world_size: int) -> None:
    data = open_dataset(arguments.url, index=arguments.index, transform=decode)
    sampler = data.batch_sampler(batch_size=32, seed=0, rank=rank, world_size=world_size)
    batches = DataLoader(data, batch_sampler=sampler, num_workers=arguments.workers)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "sampler": sampler}
    if arguments.checkpoint and arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint).items():
            parts[name].load_state_dict(state)
    network = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    steps = 0
    for epoch in range(sampler.epoch, arguments.epochs):
        sampler.set_epoch(epoch)
        seen = correct = 0
        for points, labels in batches:
            logits = network(points)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            seen, correct = seen + len(labels), correct + int((logits.argmax(1) == labels).sum())
            steps += 1
            if arguments.checkpoint and rank == 0 and steps % SAVE_EVERY_STEPS == 0:
                draft = arguments.checkpoint.with_suffix(".draft")
                torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
                draft.replace(arguments.checkpoint)
            if steps == arguments.stop_after:
                return
        if rank == 0 and seen:
            print(json.dumps({"epoch": epoch, "samples": seen, "accuracy": correct / seen}))


def main() -> None:
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        distributed.init_process_group("gloo")
    train(parse_arguments(), rank, world_size)
    if world_size > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
