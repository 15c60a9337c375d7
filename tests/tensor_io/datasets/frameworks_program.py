"""Trains two epochs on two ranks under a framework, with a kill in the second and a resume.

    python frameworks_program.py FOLDER SCENARIO...

Prints, for each scenario and rank, the batches that were trained on or the error. The frameworks
are imported once, and the ranks are forked from this process.
"""

import json
import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer

from millpond.tensor_io import mix, open_dataset
from tests.support.servers import free_ports

BATCH, KILLED_AFTER = 4, 9  # of 12 steps: 48 samples make 6 in an epoch


class Job:
    def __init__(self, folder, name, rank, is_resumed):
        self.folder, self.rank, self.is_resumed = folder / name, rank, is_resumed
        self.ways = name.split("-")
        self.data = open_dataset(folder / "data.jsonl")
        if "filter" in self.ways:
            self.data = open_dataset(folder / "more.jsonl").filter(lambda it: it["n"] < 48)
        if "mix" in self.ways:
            parts = self.data.select(slice(15)), self.data.select(slice(15, None))
            self.data = mix(parts, weights=[15, 33])
        self.options = {"epoch_samples": 48} if "stated" in self.ways else {}
        if self.options:
            self.data = self.data.filter(bool)

    def note(self, value):
        with open(self.folder / f"{self.rank}.jsonl", "a") as log:
            print(json.dumps(value), file=log)

    def stop_if_due(self, step):
        if step == (6 if "last" in self.ways else KILLED_AFTER) and not self.is_resumed:
            torch.distributed.barrier()
            os.killpg(0, signal.SIGKILL)

    def loader(self, **place):
        kind = StatefulDataLoader if "stateful" in self.ways else DataLoader
        workers = 2 * ("workers" in self.ways)
        if "sampler" in self.ways:
            self.source = self.data.batch_sampler(BATCH, **place)
            return kind(self.data, batch_sampler=self.source, num_workers=workers)
        ours, theirs = (None, BATCH) if "singly" in self.ways else (BATCH, None)
        self.source = self.data.to_torch(ours, **self.options)
        return kind(self.source, batch_size=theirs, num_workers=workers)


def with_accelerate(job):
    config = accelerate.DataLoaderConfiguration(
        dispatch_batches=False if "sharded" in job.ways else None,
        use_stateful_dataloader="own_states" in job.ways,
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    place = {"rank": job.rank, "world_size": 2} if "divided" in job.ways else {}
    loader, step = accelerator.prepare(job.loader(**place)), KILLED_AFTER * job.is_resumed
    if job.is_resumed and "own_states" in job.ways:
        loader.load_state_dict(loader.state_dict())
        next(iter(loader))
    if job.is_resumed:
        job.source.load_state_dict(json.loads((job.folder / "state").read_text()))
    for epoch in range(job.source.epoch, 2):
        job.source.set_epoch(epoch)
        for consumed, batch in enumerate(loader, 1):
            job.note(batch["n"].tolist())
            if accelerator.is_main_process and not job.is_resumed:  # rank 1 may still be reading it
                state = job.source.state_dict(consumed=consumed)
                (job.folder / "state").write_text(json.dumps(state))
            job.stop_if_due(step := step + 1)


def with_lightning(job):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def train_dataloader(self):
            return job.loader(rank=job.rank, world_size=2)

        def training_step(self, batch):
            job.stop_if_due(self.global_step)
            job.note(batch["n"].tolist())
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    steps = None if "epochs" in job.ways else 1
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        job.folder, "last", every_n_train_steps=steps, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        callbacks=[saver],
        use_distributed_sampler="distributed" in job.ways,
        **quiet,
    )
    trainer.fit(
        Model(), ckpt_path=job.folder / "last.ckpt" if job.is_resumed else None, weights_only=False
    )


def with_trainer(job):
    class Model(torch.nn.Linear):
        def forward(self, n):
            job.stop_if_due(trainer.state.global_step)
            job.note(n.tolist())
            return {"loss": (self.weight.sum() + self.bias.sum()) * 0}

    arguments = transformers.TrainingArguments(
        job.folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=BATCH,
        num_train_epochs=2,
        max_steps=12 if "filter" in job.ways else -1,
        save_steps=KILLED_AFTER,
        disable_tqdm=True,
        dataloader_num_workers=2 * ("workers" in job.ways),
        accelerator_config={"dispatch_batches": "sharded" not in job.ways},
    )
    trainer = Trainer(Model(1, 1), arguments, train_dataset=job.data.to_torch(None))
    trainer.train(resume_from_checkpoint=job.is_resumed)


def run_rank(job, port):
    os.setpgid(0, 0)  # so that the kill takes this rank's workers, and nothing else
    os.dup2(2, 1)
    signal.alarm(120)
    place = {"RANK": job.rank, "LOCAL_RANK": job.rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(value) for name, value in (place | meeting).items()})
    try:
        globals()[f"with_{job.ways[0]}"](job)
    except Exception as error:
        traceback.print_exc()
        job.note(str(error))
    os.killpg(0, signal.SIGKILL)


def run(folder, name):
    (folder / name).mkdir()
    for is_resumed in (False, True):
        (port,) = free_ports(1)
        new = multiprocessing.get_context("fork").Process
        ranks = [
            new(target=run_rank, args=(Job(folder, name, at, is_resumed), port)) for at in range(2)
        ]
        for method in ("start", "join"):
            for rank in ranks:
                getattr(rank, method)()
    logs = ((folder / name / f"{rank}.jsonl").read_text() for rank in range(2))
    return [list(map(json.loads, log.splitlines())) for log in logs]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, count in {"data.jsonl": 48, "more.jsonl": 70}.items():
        (root / name).write_text("".join(f'{{"n": {n}}}\n' for n in range(count)))
    print(json.dumps({name: run(root, name) for name in sys.argv[2:]}))
