"""A dataset's texts in stored order, and the place from which to go on reading them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....cache._settings import ConfigLike
from ....fs._stores.transport import public_url
from ....tensor_io.datasets import Dataset, open_dataset

BATCH_RECORDS = 16
_USUAL_FIELDS = ("text", "txt")
_COLUMN_FORMATS = ("parquet", "arrow")
_MAX_WARNINGS = 10

_log = logging.getLogger("millpond.embed")


class Source(NamedTuple):
    """Where the texts are, and what becomes of a record that has none."""

    urls: Sequence[str]
    field: str | None = None
    format: str | None = None
    split: str | None = None
    allows_missing: bool = False
    skips_damaged: bool = False


class Records:
    def __init__(self, source: Source, config: ConfigLike) -> None:
        self._source, self._config = source, config
        self._open(columns=None)
        self.field = source.field or _choose_field(self._data)
        if self.position()["dataset"]["format"].startswith(_COLUMN_FORMATS):
            self._open(columns=[self.field])  # so that the others are not fetched
        self.number = 0  # of the next record
        self.counts = {"empty": 0, "missing": 0}

    def _open(self, columns: list[str] | None) -> None:
        source = self._source
        self._data = open_dataset(
            source.urls,
            format=source.format,
            split=source.split,
            columns=columns,
            on_damage="skip" if source.skips_damaged else "raise",
            config=self._config,
        )
        self._loader = self._data.loader(
            BATCH_RECORDS, shuffle=False, collate=list, epoch_aware=False
        )

    @property
    def shards(self) -> list[str]:
        return self._data.shards

    def total(self) -> int | None:
        """None if counting would take a download of its own."""
        try:
            len(self._loader)
        except TypeError:
            return None
        return len(self._data)

    def position(self) -> dict[str, Any]:
        """After the last batch that was taken. It also names the data's version."""
        return self._loader.state_dict()

    def go_to(self, position: Mapping[str, Any], number: int) -> None:
        self._loader.load_state_dict(position)
        self.number = number

    def batches(self) -> Iterator[list[str | None]]:
        """None stands for a record that has no text."""
        if self.position()["finished"]:
            return
        for samples in self._loader:
            yield [self._text_of(sample) for sample in samples]

    def _text_of(self, sample: Mapping[str, Any]) -> str | None:
        text, fault = _read_text(sample, self.field)
        if fault and not self._source.allows_missing:
            raise ValueError(
                f"{self._describe(sample)} {fault}; name another --field, or pass "
                "--allow-missing to give such records a vector of zeros"
            )
        if fault:
            self._note("missing", sample, f"{fault}, so its vector is zeros")
        elif not text:
            self._note("empty", sample, f"has an empty {self.field!r}, which is embedded as it is")
        self.number += 1
        return text

    def _note(self, kind: str, sample: Mapping[str, Any], outcome: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _MAX_WARNINGS:
            more = "; more such records are only counted" * (self.counts[kind] == _MAX_WARNINGS)
            _log.warning("%s %s%s", self._describe(sample), outcome, more)

    def _describe(self, sample: Mapping[str, Any]) -> str:
        key = f", {sample['__key__']!r:.200}" if "__key__" in sample else ""
        first, *others = self._source.urls
        where = (
            self.shards[0] if len(self.shards) == 1 else public_url(first) + " ..." * bool(others)
        )
        return f"record {self.number} (counting from 0{key}) of {where}"


def _read_text(sample: Mapping[str, Any], field: str) -> tuple[str | None, str]:
    """The text, or else why there is none."""
    if field not in sample:
        return None, f"has no {field!r}, only {_names(sample)}"
    if (value := sample[field]) is None:
        return None, f"has null for {field!r}"
    if not isinstance(value, str | bytes):
        return None, f"has {type(value).__name__} for {field!r}, and not text"
    try:
        return (value if isinstance(value, bytes) else value.encode()).decode("utf-8-sig"), ""
    except UnicodeError:
        return None, f"has a {field!r} that is not valid UTF-8"


def _choose_field(data: Dataset) -> str:
    """One with a usual name, or else the first record's only text."""
    first = next(iter(data), None)
    if first is None:
        return _USUAL_FIELDS[0]
    if usual := next((name for name in _USUAL_FIELDS if name in first), None):
        return usual
    texts = [it for it in first if it != "__key__" and isinstance(first[it], str | bytes)]
    if len(texts) != 1:
        raise ValueError(
            f"the first record of {data.shards[0]} has {_names(first)}; "
            "say with --field which is the text"
        )
    return texts[0]


def _names(sample: Mapping[str, Any]) -> str:
    return f"{', '.join(map(repr, sample)) or 'nothing':.300}"
