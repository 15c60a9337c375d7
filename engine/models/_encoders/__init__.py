"""Encoders, which turn each text into one vector."""

from ._encoder import Encoder
from ._load import load_encoder

__all__ = ["Encoder", "load_encoder"]
