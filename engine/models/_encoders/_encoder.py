"""A loaded encoder."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from ..._core import keep_freed_memory
from .._files._folder import ModelFolder
from ._bert import Bert
from ._digest import digest_of
from ._heads import Head
from ._layers import Layers
from ._modules import Modules
from ._pooling import Pooling
from ._tokenizer import EncoderTokenizer

_TEXTS_AT_ONCE = 1024  # whose tokens are held together


class Encoder:
    """A model that embeds texts, made by `load_encoder`. Any number of threads may use it."""

    def __init__(
        self,
        folder: ModelFolder,
        architecture: Bert,
        layers: Layers,
        modules: Modules,
        pooling: Pooling,
        heads: Sequence[Head],
    ) -> None:
        self._folder, self._architecture, self._layers = folder, architecture, layers
        self._modules, self._pooling, self._heads = modules, pooling, heads
        self._tokenizer = EncoderTokenizer(
            folder,
            lower_case=modules.lower_case,
            max_tokens=modules.max_tokens,
            positions=architecture.max_tokens,
        )

    @property
    def width(self) -> int:
        """The length of a text's vector."""
        pooled = self._architecture.width * len(self._pooling.modes)
        whole = self._heads[-1].width if self._heads else pooled
        return min(whole, self._modules.kept_width or whole)

    @property
    def max_tokens(self) -> int:
        """The tokens of a text that count, with its prompt's and the special ones."""
        return self._tokenizer.max_tokens

    @property
    def prompts(self) -> Mapping[str, str]:
        """The model's own prompts, by name."""
        return dict(self._modules.prompts)

    def embed(
        self, texts: Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """Float32 [texts, width]. A text's vector does not depend on the others.

        `prompt` is put before each text. `prompt_name` chooses one of the model's instead, and
        with neither, the model's default prompt is used if it has one.
        """
        if isinstance(texts, str | bytes):
            raise TypeError("texts must be a list of texts, not one; write embed([text])[0]")
        prefix = self._choose_prompt(prompt, prompt_name)
        prompt_tokens = self._tokenizer.count_prompt(prefix)
        keep_freed_memory()
        checked = (prefix + require_text(it, f"text {index}") for index, it in enumerate(texts))
        results = [np.empty((0, self.width), np.float32)]
        while some := list(itertools.islice(checked, _TEXTS_AT_ONCE)):
            results.append(self._embed_ids(self._tokenizer.encode_all(some), prompt_tokens))
        return np.concatenate(results)

    def close(self) -> None:
        """Stop fetching weights that have not arrived."""
        self._folder.checkpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Encoder at {self._folder.url}>"

    def _choose_prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and name is not None:
            raise ValueError("both a prompt and a prompt's name were given; leave one out")
        if name is None:
            chosen = self._modules.default_prompt if prompt is None else prompt
        elif (chosen := self._modules.prompts.get(name)) is None:
            known = ", ".join(map(repr, self._modules.prompts)) or "none"
            raise ValueError(
                f"{self._folder.url} has no prompt named {name!r:.80} (it has {known:.200}); "
                "give the prompt's text instead"
            )
        return require_text(chosen, "the prompt")

    def _digest(self) -> str:
        """Of all that decides the vectors, so that a copy of the model has the same."""
        return digest_of(self._folder, self._architecture, self._modules, self._layers.parameters)

    def _embed_ids(self, texts: Sequence[list[int]], prompt_tokens: int) -> np.ndarray:
        result = np.empty((len(texts), self.width), np.float32)
        for batch in self._batches(texts):
            lengths = tuple(len(texts[index]) for index in batch)
            ids = np.fromiter(itertools.chain.from_iterable(texts[it] for it in batch), np.int64)
            hidden = self._hidden_states(ids, lengths)
            spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
            vectors = np.stack([self._pooling(hidden[a:b], prompt_tokens) for a, b in spans])
            for head in self._heads:
                vectors = head(vectors)
            result[batch] = vectors[:, : self.width]
        return result

    def _batches(self, texts: Sequence[list[int]]) -> Iterator[list[int]]:
        """The texts' numbers. Those of one length come together, which suits a GPU."""
        batch, tokens = [], 0
        for index in sorted(range(len(texts)), key=lambda index: len(texts[index])):
            if batch and tokens + len(texts[index]) > self._layers.batch_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(index)
            tokens += len(texts[index])
        yield batch

    def _hidden_states(self, ids: np.ndarray, lengths: tuple[int, ...]) -> np.ndarray:
        architecture = self._architecture
        if ids.max() >= architecture.vocabulary_size:
            raise ValueError(
                f"the tokenizer of {self._folder.url} gives token id {ids.max()}, but the model "
                f"has {architecture.vocabulary_size:,} tokens; check that they belong together"
            )
        size = 4 * len(ids) * (8 * architecture.width + 2 * architecture.inner_width)
        claim = _Claim()
        self._layers.parameters.make_room(claim, size)
        return architecture.hidden_states(self._layers, ids, lengths).numpy()


class _Claim:
    """Stands for one batch's working memory in a budget, for as long as it lives."""


def require_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} is {type(text).__name__}, not str; give text")
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise ValueError(
            f"{name} is not valid Unicode at character {cause.start}; give it as UTF-8"
        ) from cause
    return text
