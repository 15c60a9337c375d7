"""One of two ranks: trains with FSDP2, saves, and loads into fresh models. Prints its traffic."""

import json
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, zeros

from millpond.fs import CachedFileSystem
from millpond.tensor_io.pytorch import StorageReader, StorageWriter

rank, folder, url, options = int(sys.argv[1]), sys.argv[2], sys.argv[3], json.loads(sys.argv[4])
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(512, 1023), torch.nn.Linear(1023, 1))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 * seed)
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    model(torch.ones(2, 512)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {name: it.full_tensor() for name, it in model.state_dict().items()}


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def through(kind, cache):
    settings = {"cache_dir": f"{folder}/{cache}-{rank}", "block_size": "64KiB"}
    fs = CachedFileSystem(target_protocol="memory", **settings)
    return kind(url, storage_options=options, **settings), fs


first, second, traffic = trained(1), trained(2), {}
saved = {name: it.full_tensor() for name, it in first[0].state_dict().items()}
saving = dcp.async_save(
    state_of(*first),
    storage_writer=through(StorageWriter, "written")[0],
    process_group=dist.new_group(backend="gloo"),
)
expected = step(*first)
saving.result()

for cache in ("cold", "written"):
    state, (reader, fs) = state_of(*second), through(StorageReader, cache)
    dcp.load(state, storage_reader=reader)
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(step(*second), expected, rtol=0, atol=0)
    traffic[cache] = fs.stats().bytes_fetched

by_columns = {"0.weight": zeros(1023, 512, device_mesh=mesh, placements=[Shard(1)])}
dcp.load({"model": by_columns}, storage_reader=reader)
assert torch.equal(by_columns["0.weight"].full_tensor(), saved["0.weight"])
if not rank:
    torch.save(saved, f"{folder}/saved.pt")
dist.destroy_process_group()
print(json.dumps(traffic))
