"""The tokens that a cache holds, so that a later prompt which starts with them need not be read.

Plain keys and values serve any prefix of those tokens. A ring or a state has overwritten its past,
and serves only all of them. But chat templates often rewrite the end of the last turn, for example
to drop the model's reasoning. So a bookmark, a little before the end of each prompt, saves what is
about to be overwritten.
"""

from collections.abc import Iterator

import numpy as np

from ... import _ops
from ..._core import Tensor
from .._families._parts._tokens import Pause, States
from ._cache import Cache, overwrite

REWRITTEN_TOKENS = 16  # more than any template changes at the end of a prompt


class Bookmark:
    """Lets the cache go back to `position`, from any length up to `reach`."""

    def __init__(self, cache: Cache, position: int, reach: int) -> None:
        self.position, self._cache, self._reach = position, cache, reach
        self._layers = cache.overwriting(reach)
        self._saved: dict[tuple[int, int], list[Tensor]] = {}

    def pause(self, start: int, stop: int) -> Pause | None:
        """For the pass that reads these positions, if the bookmark is among them."""
        if not self._layers or not start <= self.position < stop:
            return None
        return Pause(self.position - start, self._layers, self._save)

    def restore(self) -> None:
        for place, saved in self._saved.items():
            for part, values in zip(self._endangered(*place), saved, strict=True):
                overwrite(part, values)

    def _save(self, layer: int, index: int) -> None:
        self._saved[layer, index] = [_ops.copy(part) for part in self._endangered(layer, index)]

    def _endangered(self, layer: int, index: int) -> Iterator[Tensor]:
        kind, array = self._cache.kinds[layer], self._cache.layers[layer][index]
        if isinstance(kind, States):
            yield array
            return
        window = kind.window
        assert window
        first, stop = max(self.position - window, 0), min(self.position, self._reach - window)
        while first < stop:
            count = min(stop - first, window - first % window)
            yield array[:, :, :, first % window : first % window + count]
            first += count


class History:
    """Is told before and after each write, so it stays true when one is interrupted."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tokens: list[int] = []  # that have passed through every layer
        self._reach = 0  # how far some layer may have got
        self._is_whole = True  # whether every layer has seen just those tokens
        self.bookmark: Bookmark | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    def forget(self) -> None:
        self._tokens, self._reach, self._is_whole, self.bookmark = [], 0, True, None

    def rewind(self, prompt: np.ndarray) -> None:
        """Keeps as much of the prompt as it can, but never its last token, which gives logits."""
        count = min(len(self._tokens), len(prompt) - 1)
        differences = np.flatnonzero(prompt[:count] != self._tokens[:count])
        shared = int(differences[0]) if differences.size else count
        bookmark, self.bookmark = self.bookmark, None
        is_continued = self._is_whole and shared == len(self._tokens)
        self._is_whole = False
        if not is_continued and self._cache.overwriting(self._reach):
            shared = bookmark.position if bookmark and bookmark.position <= shared else 0
            if bookmark and shared:
                bookmark.restore()
        del self._tokens[shared:]
        self._reach, self._is_whole = shared, True

    def begin(self, count: int) -> None:
        self._is_whole, self._reach = False, len(self._tokens) + count

    def finish(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._is_whole = True
