"""What each of four ranks does in test_ranks.py. One job runs every case, to start only once.

Rank 0 prints, for each case, what every rank saw and what the store sent meanwhile.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

from mpi4py import MPI

from millpond.tensor_io import open_checkpoint

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.support.store import LoopbackStore

WORLD = MPI.COMM_WORLD
RANK, SCRATCH = WORLD.rank, Path(sys.argv[2])
STORE = LoopbackStore(os.environ["AWS_ENDPOINT_URL"], Path(sys.argv[1]))
FILE = STORE.http("single.safetensors")
RESULTS = {}


def wait_for_all():
    request = WORLD.Ibarrier()
    while not request.Test():
        os.sched_yield()


def on_first(action):
    wait_for_all()
    result = None if RANK else action()
    wait_for_all()
    return result


def load(url, cache, *, comm=WORLD, **settings):
    settings = {"cache_dir": SCRATCH / cache, "block_size": "128KiB"} | settings
    with open_checkpoint(url, comm=comm, **settings) as checkpoint:
        digest = hashlib.sha256()
        for name in sorted(checkpoint):
            digest.update(checkpoint[name].tobytes())
        return {"digest": digest.hexdigest(), "version": checkpoint.version}


def case(name, url, cache=None, **settings):
    on_first(STORE.reset)
    try:
        seen = load(url, cache or f"{name}-{RANK}", **settings)
    except Exception as error:
        seen = {"error": f"{type(error).__name__}: {error}"}
    RESULTS[name] = {"store": on_first(STORE.stats), "ranks": WORLD.gather(seen)}


case("separate", FILE)
case("orbax", STORE.http("orbax"))
case("warm", FILE, f"separate-{RANK}")
case("one warm", FILE, "separate-0" if RANK == 2 else None)
case("shared", FILE, "shared")
case("pairs", FILE, f"pair-{RANK // 2}")
case("memory", FILE, disk_bytes=0)
case("one block", FILE, block_size="16MiB")
case("sharded", STORE.http("sharded"))
case("zip", STORE.http("arrays.npz"))
case("halves", FILE, comm=WORLD.Split(RANK // 2))
case("small", FILE, disk_bytes="2MB" if RANK == 3 else "1GB", memory_bytes=0)
on_first(lambda: STORE.set(ignore_range=1))
case("no ranges", FILE)
on_first(lambda: STORE.set(ignore_range=0))

case("local", STORE.bucket / "single.safetensors")
case("local copies", STORE.bucket / ("copy.safetensors" if RANK else "single.safetensors"))
case("local others", STORE.bucket / ("newer.safetensors" if RANK == 3 else "single.safetensors"))
case("other url", STORE.http("copy.safetensors") if RANK == 1 else FILE)
case("other blocks", FILE, block_size="64KiB" if RANK == 2 else "128KiB")
case("bad setting", FILE, disk_bytes="lots" if RANK == 3 else "1GB")
case("offline rank", FILE, offline=RANK == 1)
case("missing", STORE.http("absent.safetensors"))

# Rank 0 knows the old version and has only its header. In the other case, the others have it all.
open_checkpoint(FILE, cache_dir=SCRATCH / f"replaced-{RANK}", block_size="128KiB")
on_first(lambda: STORE.put("single.safetensors", (STORE.bucket / "newer.safetensors").read_bytes()))
case("replaced", FILE)
case("others stale", FILE, f"separate-{RANK}" if RANK else None)

if not RANK:
    print(json.dumps(RESULTS))
