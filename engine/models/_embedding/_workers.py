"""Who embeds the texts: this process, or a Dask cluster's workers."""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ....cache._settings import CacheConfig
from ....fs._objects import clean_url, is_plain_local
from ....tensor_io.datasets._pipeline import connect_to_cluster, result_of
from .._encoders import Encoder, load_encoder

Label = TypeVar("Label")
Texts = Sequence[str | None]
Result = tuple[np.ndarray, float]  # the vectors, and the seconds that they took

_RECOUNT_SECONDS = 5
_loading = threading.Lock()


class ModelOptions(NamedTuple):
    """All that a worker needs to load the model. Without a config it uses its own settings."""

    url: str
    adapter: str | None = None
    precision: str = "full"
    device: str = "cpu"
    memory_budget: str | None = None
    config: CacheConfig | None = None

    def load(self, **more: Any) -> Encoder:
        return load_encoder(**self._asdict(), **more)


def embed_texts(encoder: Encoder, texts: Texts, prompt: str) -> Result:
    started, vectors = time.monotonic(), np.zeros((len(texts), encoder.width), np.float32)
    present = [at for at, text in enumerate(texts) if text is not None]
    vectors[present] = encoder.embed([it for it in texts if it is not None], prompt=prompt)
    return vectors, time.monotonic() - started


def embed_on_cluster(
    address: str,
    model: ModelOptions,
    digest: str,
    prompt: str,
    chunks: Iterable[tuple[Texts, Label]],
) -> Generator[tuple[Result, Label]]:
    """In the order of the chunks, of which each of the workers' threads is given two at a time."""
    model = model._replace(
        url=_absolute(model.url), adapter=model.adapter and _absolute(model.adapter)
    )
    pending: deque[tuple[Any, Label]] = deque()
    with connect_to_cluster(address) as client:

        @functools.lru_cache(maxsize=1)
        def threads(_period: float) -> int:
            return sum(client.nthreads().values())

        def take(down_to: int) -> Iterator[tuple[Result, Label]]:
            while len(pending) > down_to or (pending and pending[0][0].done()):
                future, label = pending.popleft()
                yield result_of(future), label

        for texts, label in chunks:
            task = _Task(model, digest, prompt, texts)
            pending.append((client.submit(_Task.embed, task, pure=False), label))
            yield from take(2 * threads(time.monotonic() // _RECOUNT_SECONDS))
        yield from take(0)


class _Task:
    """Dask would look inside a plain list or tuple for its own keys."""

    def __init__(self, model: ModelOptions, digest: str, prompt: str, texts: Texts) -> None:
        self._model, self._digest, self._prompt, self._texts = model, digest, prompt, texts

    def embed(self) -> Result:
        with _loading:
            if self._digest not in _loaded or _loaded[self._digest][0] != self._model:
                _loaded.clear()
                _loaded[self._digest] = self._model, self._load()
            _, encoder = _loaded[self._digest]
        return embed_texts(encoder, self._texts, self._prompt)

    def _load(self) -> Encoder:
        encoder = self._model.load()
        if encoder._digest() != self._digest:
            encoder.close()
            raise ValueError(
                f"a worker finds another model at {encoder._folder.url} than this run began with; "
                "give a URL that names one version on every host"
            )
        return encoder


_loaded: dict[str, tuple[ModelOptions, Encoder]] = {}  # a worker's latest, by its digest


def _absolute(url: str) -> str:
    is_relative = is_plain_local(clean_url(url)) and not url.startswith(("file:", "local:", "~"))
    return os.path.abspath(url) if is_relative else url
