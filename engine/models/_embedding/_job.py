"""One run: reads the texts, has them embedded, saves parts as it goes, and joins them."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import numpy as np

from ....tensor_io.datasets import DatasetChangedError
from .._settings import Settings
from ._output import Output
from ._parts import Parts
from ._records import BATCH_RECORDS, Records, Source
from ._workers import ModelOptions, Texts, embed_on_cluster, embed_texts

Position = Mapping[str, Any]
Progress = Callable[[int, int | None], None]  # records done, and in all if that is known

_CHUNK_SECONDS = 0.5
_MAX_CHUNK_RECORDS = 4096
_MAX_CHUNK_CHARACTERS = 2**24
_MAX_PART_BYTES = 32 * 2**20
_SAVE_SECONDS = 1, 60  # between parts: a tenth of the time so far, within these bounds
_START_AGAIN = "pass --overwrite to start again, or choose another --output"


class Summary(NamedTuple):
    output: str
    records: int
    width: int
    resumed_at: int  # the records that earlier runs had done. The rest count this run's alone
    empty: int
    missing: int


def embed_dataset(
    model: ModelOptions,
    source: Source,
    output_url: str,
    *,
    prompt: str | None = None,
    prompt_name: str | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Summary:
    output, records = Output(output_url, model.config), Records(source, model.config)
    if output.url in records.shards:
        raise ValueError(f"{output.url} is a file of the dataset; choose another --output")
    # With a cluster, this copy only names the model, so it needs no GPU.
    with (model._replace(device="cpu") if scheduler else model).load() as encoder:
        prompt, digest = encoder._choose_prompt(prompt, prompt_name), encoder._digest()
        parts = output.parts(encoder.width)
        options = {"precision": model.precision, "prompt": prompt, "field": records.field}
        _start(output, parts, records, {"model": digest, **options}, overwrite=overwrite)
        resumed_at, total = parts.records, records.total() if progress else None
        chunks, saver = _Chunks(records), _Saver(parts)
        if scheduler:
            results = embed_on_cluster(scheduler, model, digest, prompt, chunks)
        else:
            results = ((embed_texts(encoder, texts, prompt), after) for texts, after in chunks)
        with closing(results), saver:
            if progress:
                progress(resumed_at, total)
            for (vectors, seconds), position in results:
                chunks.note(len(vectors), seconds)
                saver.add(vectors, position)
                if progress:
                    progress(saver.records, total)
        chunks.raise_failure()
    output.write(parts, encoder.width)
    parts.remove()
    return Summary(output.url, parts.records, encoder.width, resumed_at, **records.counts)


def _start(
    output: Output, parts: Parts, records: Records, facts: Mapping[str, str], *, overwrite: bool
) -> None:
    """Resumes the run that was begun with these facts and this data, or else begins one."""
    beginning = records.position()
    try:
        if (state := parts.read_state()) and (position := parts.resume()) is not None:
            _require_same(state, facts, records, parts.url)
            records.go_to(position, parts.records)
            return
    except ValueError as error:
        if not overwrite:
            raise type(error)(f"{str(error).rpartition('; ')[0]}; {_START_AGAIN}") from error
    if output.exists() and not overwrite:
        raise FileExistsError(
            f"{output.url} already exists; pass --overwrite to replace it, or choose another name"
        )
    records.go_to(beginning, 0)
    parts.begin({**facts, "data": beginning})


def _require_same(state: Settings, facts: Mapping[str, str], records: Records, url: str) -> None:
    if state.get("model") != facts["model"]:
        raise ValueError(f"the run in {url} began with another model or adapter; use that one")
    for name, value in facts.items():
        if (saved := state.get(name)) != value:
            raise ValueError(
                f"the run in {url} began with --{name} {saved!r:.80}, not {value!r:.80}; keep to it"
            )
    try:
        records.go_to(state.table("data").values, 0)
    except DatasetChangedError as cause:
        change = str(cause).partition(" since ")[0]
        raise ValueError(f"{change} since the run in {url} began; restore the data") from cause


class _Chunks:
    """Texts that are embedded together, each lot with the position after it.

    A failure to read ends them, and is raised once the texts before it have been saved.
    """

    def __init__(self, records: Records) -> None:
        self._records, self._size = records, BATCH_RECORDS
        self._failure: Exception | None = None

    def note(self, records: int, seconds: float) -> None:
        wanted = records * _CHUNK_SECONDS / max(seconds, 1e-6)
        self._size = min(wanted, 2 * self._size, _MAX_CHUNK_RECORDS)

    def __iter__(self) -> Iterator[tuple[Texts, Position]]:
        texts, characters = [], 0
        try:
            for batch in self._records.batches():
                texts += batch
                characters += sum(map(len, filter(None, batch)))
                position = self._records.position()
                if len(texts) >= self._size or characters >= _MAX_CHUNK_CHARACTERS:
                    yield texts, position
                    texts, characters = [], 0
        except Exception as failure:
            self._failure = failure
        if texts:
            yield texts, position  # pyright: ignore[reportPossiblyUnboundVariable]

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure


class _Saver:
    """Gathers vectors into parts. What it holds at the end is saved, also after a failure."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self.records = parts, parts.records
        self._waiting: list[tuple[np.ndarray, Position]] = []
        self._started = self._saved = time.monotonic()

    def add(self, vectors: np.ndarray, position: Position) -> None:
        self._waiting.append((vectors, position))
        self.records += len(vectors)
        now, (shortest, longest) = time.monotonic(), _SAVE_SECONDS
        is_due = now - self._saved >= min(max((now - self._started) / 10, shortest), longest)
        if is_due or sum(each.nbytes for each, _ in self._waiting) >= _MAX_PART_BYTES:
            self._save()

    def _save(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._parts.add(np.concatenate([vectors for vectors, _ in waiting]), waiting[-1][1])
        self._saved = time.monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        with suppress(OSError) if failure else ExitStack():
            self._save()
