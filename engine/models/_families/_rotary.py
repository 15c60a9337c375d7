"""Rotary position embeddings: the angle by which each position turns each pair of features."""

import numpy as np

from .._settings import Settings


def read_frequencies(config: Settings, head_size: int) -> np.ndarray:
    """Radians per position. Float32 throughout, since models were trained on that rounding."""
    rope = config.table("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for settings in (config, rope):
        if settings.get("partial_rotary_factor", 1) != 1:
            raise settings.unsupported("partial_rotary_factor", "whole heads must be rotated")
    config.refuse("rope_interleaved", "features must be paired across a head's halves")
    if head_size % 2:
        raise ValueError(f"{config.source} gives heads of {head_size} features; rope needs pairs")

    theta = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.choice(key, ("default", "linear", "llama3"), "default")
    if kind == "default":
        return frequencies
    slowed = frequencies / rope.positive("factor")
    if kind == "linear":
        return slowed
    # Llama 3 keeps pairs that turn often within the original context, and slows those that don't.
    few, many = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many <= few:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    context = rope.count("original_max_position_embeddings", config.get("max_position_embeddings"))
    kept = np.clip((frequencies * (context / (2 * np.pi)) - few) / (many - few), 0, 1)
    return kept * frequencies + (1 - kept) * slowed


def rotation_at(positions: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """For each position, the cosines and then the sines."""
    angles = positions[..., None].astype(np.float32) * frequencies
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)


def interleaved_rows(heads: int, head_size: int) -> np.ndarray:
    """The order of a projection's outputs that makes each rotated pair neighbours."""
    return np.arange(heads * head_size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
