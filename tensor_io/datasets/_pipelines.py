"""Filtered, packed and mixed datasets, and the methods that they share with plain ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from ._arguments import whole_number
from ._composing import Mix, Node, Pack, PipelineLoader, Steps
from ._pipeline import collate_samples, make_step

OnError = Literal["raise", "skip"]


class Samples(ABC):
    """What a `Dataset` and a `Pipeline` both can do."""

    @abstractmethod
    def _node(self) -> Node: ...

    @abstractmethod
    def loader(self, batch_size: int = 32) -> Any: ...

    def filter(
        self,
        function: Callable[..., object],
        *,
        with_seed: bool = False,
        on_error: OnError = "raise",
    ) -> "Pipeline":
        """The samples for which `function` is true. The options are those of `map`."""
        step = make_step(function, is_filter=True, with_seed=with_seed, on_error=on_error)
        return Pipeline(Steps(self._node(), step))

    def pack(self, field: str, *, length: int) -> "Pipeline":
        """Samples with only that field: all its lists of numbers joined, and cut to one length.

        What is left at the end of an epoch is too short for a sample, and is dropped.
        """
        return Pipeline(Pack(self._node(), field, whole_number("length", length, at_least=1)))

    def to_torch(
        self,
        batch_size: int | None = 32,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> Any:
        """An IterableDataset of batches, for `DataLoader(it, batch_size=None)`.

        It takes the options of `loader`, and finds its rank and the DataLoader's workers by itself.
        With `batch_size=None` it gives single samples, for a trainer that makes its own batches.
        """
        from ._torch import TorchBatches

        return TorchBatches(self, batch_size, rank, world_size, options)


class Pipeline(Samples):
    """Samples that can only be read in order: made by `filter`, `pack` and `mix`."""

    def __init__(self, node: Node) -> None:
        self._root = node

    def _node(self) -> Node:
        return self._root

    @property
    def skipped(self) -> int:
        """How many damaged records and failed samples have been skipped, in all its sources."""
        counters = {id(finish.skipped): finish.skipped for finish in self._root.finishers()}
        return sum(counter.value for counter in counters.values())

    def __iter__(self) -> Iterator[Any]:
        """Every sample, with each source in stored order."""
        for batch in self.loader(1, shuffle=False, collate=list, epoch_aware=False):
            yield from batch

    def map(
        self, function: Callable[..., Any], *, with_seed: bool = False, on_error: OnError = "raise"
    ) -> "Pipeline":
        """As `Dataset.map`."""
        step = make_step(function, is_filter=False, with_seed=with_seed, on_error=on_error)
        return Pipeline(Steps(self._root, step))

    def loader(
        self,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        shuffle_bytes: int | str | None = None,
        epoch_aware: bool = True,
        workers: int = 0,
        epoch_samples: int | None = None,
    ) -> PipelineLoader:
        """As `Dataset.loader`. With a filter or a packer, every rank reads all the data.

        To have each read only its share, give `epoch_samples`: where the epoch ends, counted over
        all ranks. Each rank's share of the data must yield its part of that number.
        """
        return PipelineLoader(
            self._root,
            collate or collate_samples,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            shuffle_bytes=shuffle_bytes,
            epoch_aware=epoch_aware,
            workers=workers,
            epoch_samples=epoch_samples,
        )


def mix(sources: Iterable[Samples], *, weights: Iterable[float] | None = None) -> Pipeline:
    """Samples from several datasets, in proportion to `weights` in every stretch of an epoch.

    The epoch ends when a source that is due has run out.
    """
    sources = [] if isinstance(sources, Samples) else list(sources)
    if not sources or not all(isinstance(source, Samples) for source in sources):
        raise TypeError("mix takes a list of datasets, such as open_dataset gives")
    weights = [1.0] * len(sources) if weights is None else [float(each) for each in weights]
    is_sound = all(0 <= weight < math.inf for weight in weights)
    if len(weights) != len(sources) or not is_sound or not any(weights):
        raise ValueError(
            f"weights is {weights!r:.100}; give {len(sources)} numbers that are 0 or more, "
            "and not all 0"
        )
    total = math.fsum(weights)
    return Pipeline(Mix([it._node() for it in sources], [it / total for it in weights]))
