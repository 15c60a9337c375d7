"""Rotary position embeddings: the angle by which each position turns each pair of features."""

import math
from dataclasses import dataclass

import numpy as np

from ..._settings import Settings

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True, slots=True, eq=False)
class Rotary:
    """Frequencies are radians per position, in float32, as models were trained on that rounding."""

    frequencies: np.ndarray
    magnitude: float = 1.0
    # Longrope turns every token of a sequence by other frequencies, once it outgrows this length.
    short_context: int | None = None
    long_frequencies: np.ndarray | None = None

    def at(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For each of [batch, tokens], the cosines and then the sines."""
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            is_long = lengths[:, None, None] > self.short_context
            frequencies = np.where(is_long, self.long_frequencies, frequencies)
        angles = positions[..., None].astype(np.float32) * frequencies
        turns = np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)
        return turns if self.magnitude == 1 else turns * np.float32(self.magnitude)


def rope_settings(config: Settings) -> Settings:
    """transformers 5 has them in one table. Before, the base was outside of it."""
    rope = config.table("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if "full_attention" in rope.values or "sliding_attention" in rope.values:
        raise config.unsupported("rope_parameters", "this family's layers share one rotation")
    return rope


def read_rotary(
    config: Settings,
    rope: Settings,
    head_size: int,
    *,
    theta: float,
    may_be_partial: bool = False,
) -> Rotary:
    """`theta` is the base, unless `rope` has its own."""
    config.refuse("rope_interleaved", "features must be paired across a head's halves")
    size = _rotated_features(config, rope, head_size, may_be_partial)
    theta = rope.positive("rope_theta", theta)
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    with np.errstate(all="ignore"):
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        if rope.get("divisors") is not None:  # GGUF's form of Llama 3's scaling
            frequencies /= _factors(rope, "divisors", len(frequencies))
        kind = rope.choice("rope_type" if rope.get("rope_type") else "type", _KINDS, "default")
        rotary = _KINDS[kind](config, rope, frequencies, theta)
    if not all(
        each is None or (each < 1e9).all() for each in (rotary.frequencies, rotary.long_frequencies)
    ):
        raise ValueError(f"rope's base or factors in {config.source} are too near 0; check them")
    return rotary


def interleaved_rows(heads: int, head_size: int) -> np.ndarray:
    """The order of a projection's outputs that makes each rotated pair neighbours."""
    return np.arange(heads * head_size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def _rotated_features(config: Settings, rope: Settings, head_size: int, partly: bool) -> int:
    name = "partial_rotary_factor"
    for settings in () if partly else (config, rope):
        if settings.get(name, 1) != 1:
            raise settings.unsupported(name, "this family rotates whole heads")
    settings = config if rope.get(name) is None else rope
    if (share := settings.positive(name, 1)) > 1:
        raise settings.invalid(name, "at most 1")
    if not (size := int(head_size * share)) or size % 2:
        raise ValueError(f"{config.source} rotates {size} features of a head; rope needs pairs")
    return size


def _original_context(config: Settings, rope: Settings) -> int:
    if config.get(_ORIGINAL_CONTEXT) is not None:
        return config.count(_ORIGINAL_CONTEXT, least=2)
    return rope.count(_ORIGINAL_CONTEXT, config.get("max_position_embeddings"), least=2)


def _stretch(config: Settings, rope: Settings) -> float:
    if rope.get("factor") is not None:
        return rope.positive("factor")
    return config.count("max_position_embeddings") / _original_context(config, rope)


def _factors(rope: Settings, name: str, count: int) -> np.ndarray:
    values = rope.get(name)
    is_list = isinstance(values, list) and len(values) == count
    if not is_list or not all(type(x) in (int, float) and 0 < x < 1e38 for x in values):
        raise rope.invalid(name, f"{count} positive numbers")
    return np.array(values, np.float32)


def _linear(config: Settings, rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    return Rotary(frequencies / rope.positive("factor"))


def _llama3(config: Settings, rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    """Keeps pairs that turn often within the original context, and slows those that don't."""
    slowed = frequencies / rope.positive("factor")
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    turns = frequencies * (_original_context(config, rope) / (2 * np.pi))
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return Rotary(kept * frequencies + (1 - kept) * slowed)


def _yarn(config: Settings, rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    """The same idea, with a ramp that is linear in the pair's index, and sharper attention."""
    factor, context, pairs = (
        _stretch(config, rope),
        _original_context(config, rope),
        len(frequencies),
    )
    if theta <= 1:
        raise rope.invalid("rope_theta", "above 1")

    def pair_that_turns(name: str, default: float) -> float:
        times = rope.positive(name) if rope.get(name) else default
        return pairs * (math.log(context / (2 * math.pi)) - math.log(times)) / math.log(theta)

    def gain(name: str | None = None) -> float:
        return 1 + 0.1 * (rope.positive(name) if name else 1) * math.log(max(factor, 1))

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.switch("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    is_ratio = rope.get("mscale") and rope.get("mscale_all_dim")
    magnitude = gain("mscale") / gain("mscale_all_dim") if is_ratio else gain()
    return Rotary(
        frequencies / factor * slowed + frequencies * (1 - slowed),
        rope.positive("attention_factor", magnitude),
    )


def _longrope(config: Settings, rope: Settings, frequencies: np.ndarray, theta: float) -> Rotary:
    for name in ("short_mscale", "long_mscale"):
        rope.refuse(name, "one attention_factor must serve every length")
    context = _original_context(config, rope)
    magnitude = math.sqrt(1 + math.log(max(_stretch(config, rope), 1)) / math.log(context))
    short, long = (
        frequencies / _factors(rope, name, len(frequencies))
        for name in ("short_factor", "long_factor")
    )
    return Rotary(short, rope.positive("attention_factor", magnitude), context, long)


_KINDS = {
    "default": lambda config, rope, frequencies, theta: Rotary(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
