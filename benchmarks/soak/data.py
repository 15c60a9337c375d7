"""What the soak's store holds, made so that any part of it can be checked alone."""

import numpy as np
from safetensors.numpy import save

from tests.support.shards import padding, shard_bytes
from tests.support.store import LoopbackStore

OBJECTS, OBJECT_WORDS, WORD_BYTES = 6, 2**18, 8
TENSORS, TENSOR_WORDS = 4, 2**16
SHARDS, SHARD_SAMPLES, SAMPLE_BYTES = 12, 16, 20_000
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it can be undone
_UNMIXER = np.uint64(pow(int(_MIXER), -1, 2**64))


def words(number: int, version: int, start: int, stop: int) -> np.ndarray:
    """Each word tells its object, its version and its place."""
    return (np.arange(start, stop, dtype=np.uint64) + (version << 40 | number << 32)) * _MIXER


def is_one_version(data: bytes, number: int, start: int, stop: int) -> bool:
    if len(data) != (stop - start) * WORD_BYTES:
        return False
    found = np.frombuffer(data, np.uint64)
    version = int((found[:1] * _UNMIXER)[0]) >> 40
    return bool((found == words(number, version, start, stop)).all())


def tensor(number: int) -> np.ndarray:
    return words(number, 0, 0, TENSOR_WORDS).view(np.int64)


def is_sample(sample: dict[str, bytes]) -> bool:
    return sample["pad"] == padding(int(sample["id"]), SAMPLE_BYTES)


def put_object(store: LoopbackStore, number: int, version: int) -> None:
    store.put(f"objects/{number}", words(number, version, 0, OBJECT_WORDS).tobytes())


def fill(store: LoopbackStore) -> None:
    for number in range(OBJECTS):
        put_object(store, number, 0)
    store.put("model.safetensors", save({str(n): tensor(n) for n in range(TENSORS)}))
    for shard in range(SHARDS):
        ids = range(shard * SHARD_SAMPLES, (shard + 1) * SHARD_SAMPLES)
        store.put(f"shards/{shard:02}.tar", shard_bytes("tar", ids, SAMPLE_BYTES))
