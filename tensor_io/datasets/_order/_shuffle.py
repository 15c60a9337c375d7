"""Permutations in our own arithmetic: NumPy's generators may change, and a saved order may not."""

import hashlib

import numpy as np

_SORTED_UP_TO = 2**16
_ROUNDS = 6


def derive_key(*parts: object) -> int:
    """Unrelated keys for any two different lists of parts, however alike."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64's outputs at these steps, from the state `key`."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def permutation(size: int, key: int) -> np.ndarray:
    return np.argsort(scramble(np.arange(size), key), kind="stable")


def permuted_range(size: int, key: int, start: int, stop: int) -> np.ndarray:
    """Entries `start` to `stop` of a permutation, in memory that does not grow with its size."""
    if size <= _SORTED_UP_TO:
        return permutation(size, key)[start:stop]
    # A Feistel network permutes a range of 4**half; values that land outside go round again.
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    keys = [derive_key(key, step) for step in range(_ROUNDS)]
    values = np.arange(start, stop, dtype=np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (scramble(right, round_key) & mask)
        values[outside] = left << half | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
