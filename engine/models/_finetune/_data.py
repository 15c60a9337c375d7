"""A run's records: opening them, holding some out, and gathering them into steps."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ....fs._access import open_store
from ....tensor_io.datasets import Dataset, DatasetChangedError, open_dataset
from .._loading import Url
from ._examples import Example, ExampleMaker
from ._folders import Places
from ._recipe import Recipe


class Source(NamedTuple):
    """Where records are, and how to read them."""

    urls: Sequence[Url]
    split: str | None = None
    format: str | None = None
    dtype: str | None = None
    on_damage: Literal["raise", "skip"] = "raise"

    def describe(self, places: Places) -> str:
        store, path = open_store(self.urls[0], **places.options(self.urls[0]))
        return store.describe(path) + (" and the other data" if len(self.urls) > 1 else "")

    def examples(self, maker: ExampleMaker, places: Places) -> Dataset:
        """An error in a record then names its file and its number."""
        options: dict[str, Any] = {"format": self.format, "dtype": self.dtype, "split": self.split}
        options |= {"on_damage": self.on_damage, **places.options(self.urls[0])}
        try:
            records = open_dataset(self.urls, **options)
        except ValueError as error:
            if "window=" not in str(error):  # which a flat file of tokens asks for
                raise
            if self.dtype is None and "dtype=" in str(error):
                raise ValueError(
                    f"{self.describe(places)} does not say what type its tokens have; "
                    'pass dtype="uint16", or the type that they were written in'
                ) from error
            records = open_dataset(self.urls, **options, window=maker.max_length)
        if records.format == "npy" and len(records) and not np.ndim(records[0]["data"]):
            records = open_dataset(self.urls, **options, window=maker.max_length)
        elif records.format in ("csv", "tsv"):  # an answer of 3.50 is not to become 3.5
            options["dtype"] = str
            records = open_dataset(self.urls, **options).map(_with_plain_lines)
        elif records.format in ("parquet", "arrow"):
            records = records.map(_without_inner_nulls)
        return records.map(maker)


def _with_plain_lines(row: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.replace("\r\n", "\n") if isinstance(v, str) else v for k, v in row.items()}


def _without_inner_nulls(row: Mapping[str, Any]) -> dict[str, Any]:
    """A column gives each of its objects the fields of all, down to a tool's arguments."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(each) for name, each in value.items() if each is not None}
        return list(map(cleaned, value)) if isinstance(value, list) else value

    return {name: cleaned(value) for name, value in row.items()}


def hold_out(examples: Dataset, recipe: Recipe) -> tuple[Dataset, Dataset]:
    """The records to train on, and those to validate on, which the seed chooses."""
    total, wanted = len(examples), recipe.hold_out
    count = int(wanted) if wanted >= 1 else max(round(wanted * total), 1)
    if count >= total:
        raise ValueError(f"`hold_out` leaves none of the {total:,} records to train on; lower it")
    is_held = np.zeros(total, bool)
    is_held[np.random.default_rng([recipe.seed, 1]).choice(total, count, replace=False)] = True
    return examples.select(np.flatnonzero(~is_held)), examples.select(np.flatnonzero(is_held))


class Steps:
    """Each pass is an epoch, as a list of examples for each step."""

    def __init__(self, examples: Dataset, recipe: Recipe) -> None:
        self._examples, self._recipe = examples, recipe
        self._records = recipe.batch_size * recipe.accumulate
        self._loader = examples.loader(
            1 if recipe.pack else self._records,
            shuffle=recipe.shuffle,
            seed=recipe.seed,
            collate=list,
        )
        self.state: Mapping[str, Any] = {}  # from which the step after the latest one is read

    def count(self, epochs: int) -> int:
        """Packed steps depend on the order, so those are counted by making them."""
        if not self._recipe.pack:
            return epochs * math.ceil(len(self._examples) / self._records)
        trial = Steps(self._examples, self._recipe)
        return sum(1 for _ in itertools.chain.from_iterable(itertools.repeat(trial, epochs)))

    def resume(self, state: Mapping[str, Any]) -> None:
        try:
            self._loader.load_state_dict(state)
        except DatasetChangedError as cause:
            raise DatasetChangedError(
                f"{str(cause).partition(';')[0]}; resume with the same `data`, or go on from this "
                "run's result (an adapter by `adapter`) in another `output`"
            ) from cause

    def __iter__(self) -> Iterator[list[Example]]:
        if self._recipe.pack:
            yield from self._packed(self._records * self._recipe.max_length)
            return
        for examples in self._loader:
            self.state = self._loader.state_dict()
            yield examples

    def _packed(self, most_tokens: int) -> Iterator[list[Example]]:
        """Whole records only: one that was cut in two would lose its prompt."""
        held: list[Example] = []
        filled, state = 0, self.state
        for examples in self._loader:
            tokens = sum(each.tokens for each in examples)
            if filled and filled + tokens > most_tokens:
                self.state = state
                yield held
                held, filled = [], 0
            held += examples
            filled, state = filled + tokens, self._loader.state_dict()
        if held:
            self.state = state
            yield held
