"""Choosing the next token from its logits."""

import math
import operator

import numpy as np


class Sampler:
    """Applies the temperature, then top-k, then top-p. A temperature of 0 is greedy."""

    def __init__(
        self,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature}; set it to 0 (greedy) or more")
        if top_k is not None and operator.index(top_k) < 1:
            raise ValueError(f"top_k is {top_k}; set it to 1 or more, or leave it out")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p is {top_p}; set it above 0 and at most 1, or leave it out")
        if seed is not None and operator.index(seed) < 0:
            raise ValueError(f"seed is {seed}; set it to 0 or more, or leave it out")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise ValueError(f"the model gave a logit of {logits[best]}; its weights are damaged")
        if self._random is None:
            return best
        ids, weights = self.candidates(logits)
        totals = np.cumsum(weights)
        return int(ids[np.searchsorted(totals[:-1], self._random.random() * totals[-1], "right")])

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids that may be drawn, and weights in proportion to their chances."""
        ids = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(ids):
            ids = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p is None or self._top_p == 1:
            return ids, weights
        total = weights.sum()
        # Tokens below this weight cannot add up to the tail that is cut, so they need no sorting.
        likely = np.flatnonzero(weights >= min((1 - self._top_p) * total / len(ids), 1.0))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        kept = order[: np.searchsorted(np.cumsum(weights[order]), self._top_p * total) + 1]
        return ids[kept], weights[kept]
