"""From a vector for each token to one for the text."""

from collections.abc import Callable

import numpy as np

from .._settings import Settings


def _weighted_mean(rows: np.ndarray, first: int) -> np.ndarray:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
    return (rows * weights[:, None]).sum(0) / weights.sum()


# By name: the switch that older files have for it, and a function of the rows and their place.
_MODES: dict[str, tuple[str, Callable[[np.ndarray, int], np.ndarray]]] = {
    "cls": ("cls_token", lambda rows, _: rows[0]),
    "max": ("max_tokens", lambda rows, _: rows.max(0)),
    "mean": ("mean_tokens", lambda rows, _: rows.sum(0) / len(rows)),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    ),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda rows, _: rows[-1]),
}


class Pooling:
    """One or more ways of pooling, with their results side by side."""

    def __init__(self, config: Settings) -> None:
        switches = {f"pooling_mode_{switch}": name for name, (switch, _) in _MODES.items()}
        sizes = ("embedding_dimension", "word_embedding_dimension")
        for key in config.values.keys() - {"pooling_mode", "include_prompt", *sizes, *switches}:
            config.refuse(key, "use sentence-transformers for this model")
        modes = config.get("pooling_mode")
        if modes is None:
            modes = [name for key, name in switches.items() if config.switch(key)] or ["mean"]
        self.modes = modes if isinstance(modes, list) else [modes]
        if not 0 < len(self.modes) <= len(_MODES) or any(it not in [*_MODES] for it in self.modes):
            raise config.unsupported("pooling_mode", f"millpond runs {', '.join(_MODES)}")
        self.includes_prompt = config.switch("include_prompt", True)

    def __call__(self, rows: np.ndarray, prompt_tokens: int) -> np.ndarray:
        """`rows` are one text's, of which so many are its prompt's. The last always counts."""
        first = 0 if self.includes_prompt else min(prompt_tokens, len(rows) - 1)
        return np.concatenate([_MODES[mode][1](rows[first:], first) for mode in self.modes])
