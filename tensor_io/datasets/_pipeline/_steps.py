"""The user's functions, and how one sample goes through them."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._shards import ChunkCatalog

_ORDINAL_BITS = 32


class Dropped(NamedTuple):
    """In place of a sample that a filter has refused, or that a function has failed on."""

    error: str | None = None
    steps: int = 0  # in a pipeline, the number of the steps that dropped it


class Step(NamedTuple):
    function: Callable[..., Any]
    is_filter: bool = False
    with_seed: bool = False
    skips_errors: bool = False


def make_step(function: Any, *, is_filter: bool, with_seed: bool, on_error: str) -> Step:
    if not callable(function):
        raise TypeError(f"{function!r:.60} is not a function; pass one that takes a sample")
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error is {on_error!r}; set it to "raise" or "skip"')
    return Step(function, is_filter, bool(with_seed), on_error == "skip")


def origins_of(chunks: Any, ordinals: Any) -> list[int]:
    """A number for each sample that needs no counting, from arrays of its chunk and its place."""
    return (chunks << _ORDINAL_BITS | ordinals).tolist()


def indexes_of(catalog: ChunkCatalog, origins: list[int]) -> list[int]:
    chunks, ordinals = np.divmod(np.array(origins, np.int64), 2**_ORDINAL_BITS)
    stored, given = catalog.first_samples()[chunks] + ordinals, catalog.given_index
    return (stored if given is None else given[stored]).tolist()


def describe_origin(catalog: ChunkCatalog, origin: int, sample: object) -> str:
    chunk, ordinal = divmod(origin, 2**_ORDINAL_BITS)
    shard = catalog.shards[catalog.shard_of[chunk]]
    if isinstance(sample, dict) and isinstance(key := sample.get("__key__"), str):
        return f"the sample {key!r} of {shard.blob.url}"
    return f"{shard.describe_sample(int(catalog.chunk_of[chunk]), ordinal)} of {shard.blob.url}"


def run_steps(
    steps: Sequence[Step],
    sample: Any,
    identity: tuple[object, ...],
    describe: Callable[[Any, Any], str],
) -> Any:
    """The result, or Dropped. `identity` tells this sample and epoch from all others.

    `describe` names the sample, given its identity and what it was before the steps.
    """
    value = sample
    for number, (function, is_filter, with_seed, skips_errors) in enumerate(steps):
        try:
            result = function(value, _seed(identity, number)) if with_seed else function(value)
            if is_filter and not result:
                return Dropped()
        except Exception as error:
            where = describe(identity, sample)
            if skips_errors:
                return Dropped(f"{type(error).__name__}: {error}, on {where}")
            if isinstance(error, StopIteration):  # it would pass for the end of the epoch
                raise RuntimeError(f"a transform raised StopIteration on {where}") from error
            _name_sample(error, where)
            raise
        value = value if is_filter else result
    return value


def _seed(identity: tuple[object, ...], step: int) -> int:
    """32 bits, which every random number generator takes."""
    text = repr((identity, step)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=4).digest())


def _name_sample(error: Exception, where: str) -> None:
    """Keeps the error's type, for callers that catch it."""
    if error.args == (str(error),):
        error.args = (f"{error} (while transforming {where})",)
    else:
        error.add_note(f"while transforming {where}")
