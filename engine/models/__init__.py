"""Language models, run from their URLs."""

from ._load import load_model
from ._model import Model
from ._text._tokenizer import Tokenizer

__all__ = ["Model", "Tokenizer", "load_model"]
