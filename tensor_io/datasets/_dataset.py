"""A dataset, and the function that opens one."""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ...cache._base import parse_size
from ...cache._settings import ConfigLike, resolve_config
from ...fs._access import open_store
from ._arguments import whole_number
from ._composing import Node, Source
from ._formats import ShardOptions, parse_format
from ._opening import Opening
from ._order import MAX_WINDOW_BYTES
from ._pipeline import (
    BatchSampler,
    Broken,
    FailureNotice,
    Finisher,
    Loader,
    LocalityWatch,
    PlannedBatch,
    Step,
    TwinIndex,
    collate_samples,
    index_on_cluster,
    make_step,
    read_at,
    to_bag,
)
from ._pipelines import OnError, Samples
from ._shards import (
    ChunkCatalog,
    Recent,
    Sample,
    SelectedShard,
    ShardIndex,
    damage_in,
    publish_index,
    select,
)

Url = str | os.PathLike[str]


class Dataset(Samples):
    """The samples of some shards, at the versions they had when `open_dataset` found them.

    It is safe across threads and forks, and picklable if its transform is.
    """

    def __init__(
        self, catalog: ChunkCatalog, finish: Finisher, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._catalog, self._finish, self._storage_options = catalog, finish, storage_options
        self._recent = Recent(MAX_WINDOW_BYTES * 3 // 2)
        self._locality = LocalityWatch(catalog)
        self._failures = FailureNotice()
        self._classes: list[str] | None = None

    @property
    def shards(self) -> list[str]:
        """The URLs of the files, in order and free of credentials."""
        return [shard.blob.url for shard in self._catalog.shards]

    @property
    def format(self) -> str:
        """The name of the files' format, as `open_dataset` takes it."""
        found = parse_format(self._catalog.shards[0].layout).format
        assert found
        return found.name

    @property
    def classes(self) -> list[str] | None:
        """With `labels="folders"`, the sorted names of the classes. A label is a place in them."""
        return self._classes and list(self._classes)

    @property
    def skipped(self) -> int:
        """How many damaged records and failed samples have been skipped, here and in workers."""
        return self._finish.skipped.value

    def __repr__(self) -> str:
        shards = self._catalog.shards
        return f"<Dataset: {len(shards)} {shards[0].layout} files from {shards[0].blob.url}>"

    def __len__(self) -> int:
        """The number of samples. Tar, TFRecord and JSON Lines shards are read once to learn it."""
        return int(self._catalog.first_samples()[-1])

    def __getitem__(self, index: int) -> Any:
        return self._finish(*self._read([index]), may_skip=False)[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        """Several samples, less any that are skipped. PyTorch's DataLoader calls this."""
        try:
            epoch = indexes.epoch if isinstance(indexes, PlannedBatch) else (0, 0)
            return self._finish(*self._read(indexes), epoch)
        except BaseException:
            if isinstance(indexes, PlannedBatch):
                self._failures.post(indexes.label)
            raise

    def __iter__(self) -> Iterator[Any]:
        """Every sample, in stored order."""
        batches = self.loader(batch_size=16, shuffle=False, collate=list, epoch_aware=False)
        return itertools.chain.from_iterable(batches)

    def _read(
        self, indexes: Sequence[int]
    ) -> tuple[ChunkCatalog, list[Sample | Broken], list[int]]:
        if isinstance(indexes, PlannedBatch) and indexes.carried:
            return self._catalog, *indexes.carried
        is_twins = TwinIndex in map(type, indexes)
        catalog = self._catalog.twin() if is_twins else self._catalog
        wanted = _checked_indexes(catalog, indexes)
        if not (is_twins or isinstance(indexes, PlannedBatch)):
            self._locality.observe(wanted)
        return catalog, *read_at(catalog, wanted, self._recent)

    def _node(self) -> Node:
        return Source(self._catalog, self._finish)

    def _derived(self, catalog: ChunkCatalog, finish: Finisher) -> "Dataset":
        derived = Dataset(catalog, finish, self._storage_options)
        derived._classes = self._classes
        return derived

    def select(self, indexes: slice | Iterable[int]) -> "Dataset":
        """A dataset of these samples, in this order. It needs `len`, which may read every shard."""
        if isinstance(indexes, slice):
            chosen = range(len(self))[indexes]
        elif isinstance(indexes, range) and all(
            0 <= it < len(self) for it in (*indexes[:1], *indexes[-1:])
        ):
            chosen = indexes
        else:
            listed = indexes.tolist() if isinstance(indexes, np.ndarray) else list(indexes)
            if listed and isinstance(listed[0], bool):
                raise TypeError("select takes indexes, not a mask; pass numpy.flatnonzero(mask)")
            chosen = _checked_indexes(self._catalog, listed)
        return self._derived(select(self._catalog, chosen), self._finish)

    def map(
        self, function: Callable[..., Any], *, with_seed: bool = False, on_error: OnError = "raise"
    ) -> "Dataset":
        """A dataset of `function(sample)` or, `with_seed`, of `function(sample, seed)`.

        The seed depends only on the loader's seed, the epoch and the sample. With
        `on_error="skip"`, a sample on which the function raises is logged and counted in `skipped`.
        """
        step = make_step(function, is_filter=False, with_seed=with_seed, on_error=on_error)
        return self._derived(self._catalog, self._finish.followed_by(step))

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
    ) -> Loader:
        """Batches in an order that the seed and the epoch decide.

        Ranks get disjoint samples and equal numbers of batches. `collate` makes a batch from a list
        of samples, in place of `collate_samples`. `shuffle_bytes` is how much data is shuffled
        together, up to 64 MiB by default. `epoch_aware` keeps a fixed share of the data cached
        when not all of it fits. `workers` processes run the transforms and `collate`.
        """
        return Loader(
            self._catalog,
            self._finish,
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
        )

    def batch_sampler(
        self,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        shuffle_bytes: int | str | None = None,
        epoch_aware: bool = True,
    ) -> BatchSampler:
        """The order of `loader` as lists of indexes, for `DataLoader(data, batch_sampler=...)`."""
        sampler = BatchSampler(
            self._catalog,
            self._failures,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            shuffle_bytes=shuffle_bytes,
            epoch_aware=epoch_aware,
        )
        self._catalog.first_samples()  # now, so that each worker inherits the index
        if shuffle_bytes is not None:
            window_bytes = parse_size(shuffle_bytes, name="shuffle_bytes")
            self._recent = Recent(max(self._recent.capacity, window_bytes * 3 // 2))
        self._failures.share()
        if self._finish.skips:
            self._finish.skipped.share()
        return sampler

    def save_index(
        self,
        url: Url,
        *,
        scheduler: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Write the index for other hosts to open with `index=url`.

        With `scheduler`, that Dask cluster reads the shards. `storage_options` default to the
        dataset's. `progress` is called with the bytes read and the bytes to read.
        """
        catalog = self._catalog
        if isinstance(catalog.shards[0], SelectedShard):
            raise ValueError("an index describes whole shards; save it before select")
        options = self._storage_options if storage_options is None else storage_options
        store, path = open_store(url, config=catalog.store.config, storage_options=options)
        if store.describe(path) in self.shards:
            raise ValueError(
                f"{store.describe(path)} is a file of the dataset; choose another name"
            )
        if scheduler:
            indexes = index_on_cluster(scheduler, catalog.shards, progress)
        else:
            catalog.summarize(progress)
            indexes = (shard.export_index() for shard in catalog.shards)
        publish_index(store, path, catalog, self._checked(indexes))

    def _checked(self, indexes: Iterable[ShardIndex]) -> Iterator[ShardIndex]:
        """Keep each shard's summary, and apply `on_damage` to what its scan found."""
        for shard, (summary, tables) in zip(self._catalog.shards, indexes, strict=True):
            shard.keep_summary(summary)
            for damage in damage_in(summary):
                self._finish.admits(Broken(shard, damage))
            yield summary, tables

    def to_dask(self, *, partition_bytes: int | str = "64MiB") -> Any:
        """The samples in stored order as a `dask.bag.Bag`, whose workers read their own partitions.

        A partition is about `partition_bytes` of stored data. Tar, TFRecord and gzip stay whole.
        """
        size = parse_size(partition_bytes, name="partition_bytes")
        size = whole_number("partition_bytes", size, at_least=1)
        return to_bag(self._catalog, self._finish, partition_bytes=size)


def open_dataset(
    url: Url | Iterable[Url],
    *,
    format: str | None = None,
    columns: Iterable[str] | None = None,
    transform: Callable[[Sample], Any] | None = None,
    index: Url | None = None,
    dtype: Any = None,
    window: int | None = None,
    stride: int | None = None,
    split: str | None = None,
    labels: Literal["folders"] | None = None,
    on_damage: Literal["raise", "skip"] = "raise",
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> Dataset:
    """Open shards where they lie. `url` is a file, glob, brace range or folder, or a list of them.

    `format` is needed only if neither content nor names tell it. `columns` selects fields, and
    `transform` maps each sample. `index` is a file from `millpond index`. `dtype`, `window` and
    `stride` describe token files. `split` chooses one of a folder's splits, and `labels="folders"`
    adds each file's class as "label". With `on_damage="skip"`, damaged records are logged and
    counted in `skipped`. `dtype=str` keeps a CSV's fields as text.
    """
    urls = [os.fspath(each) for each in ([url] if isinstance(url, str | os.PathLike) else url)]
    if not urls or not all(urls):
        raise ValueError("the dataset's URL is empty; name a file, glob or folder")
    if on_damage not in ("raise", "skip"):
        raise ValueError(f'on_damage is {on_damage!r}; set it to "raise" or "skip"')
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
        if not columns:
            raise ValueError("columns is empty; name some, or leave it out to get all")
    if window is not None:
        window = whole_number("window", window, at_least=1)
    if stride is not None:
        stride = whole_number("stride", stride, at_least=1)
    if labels not in (None, "folders"):
        raise ValueError(f'labels is {labels!r}; set it to "folders", or leave it out')
    if split is not None and not (isinstance(split, str) and split):
        raise ValueError(f'split is {split!r}; set it to one name, such as "train"')
    options = ShardOptions(columns=columns, dtype=_token_type(dtype), window=window, stride=stride)
    resolved, has_labels = resolve_config(config, settings), labels is not None
    opening = Opening(urls, format, options, split, has_labels, index, resolved, storage_options)
    catalog, found = opening.open()
    selection = None if found.format.selects_columns else columns
    steps = (Step(transform),) if transform else ()
    finish = Finisher(skips=on_damage == "skip", columns=selection, steps=steps)
    dataset = Dataset(catalog, finish, storage_options)
    dataset._classes = found.classes
    return dataset


def _checked_indexes(catalog: ChunkCatalog, indexes: Iterable[int]) -> np.ndarray:
    numbers, length = [operator.index(index) for index in indexes], int(catalog.first_samples()[-1])
    for number in numbers:
        if not -length <= number < length:
            raise IndexError(f"sample {number} is out of range; the dataset has {length:,}")
    return np.array(numbers, np.int64) % max(1, length)


def _token_type(dtype: Any) -> np.dtype | None:
    if dtype is not None and np.dtype(dtype).kind not in "iufU":
        raise ValueError(f'dtype is {dtype!r}; set it to a number type, such as "uint16"')
    return None if dtype is None else np.dtype(dtype)
