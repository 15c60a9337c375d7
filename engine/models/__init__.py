"""Language models and encoders, run from their URLs."""

from ._encoders import Encoder, load_encoder
from ._finetune import finetune, marked_records, merge_adapter
from ._load import load_model
from ._model import Model
from ._text._tokenizer import Tokenizer

__all__ = [
    "Encoder",
    "Model",
    "Tokenizer",
    "finetune",
    "load_encoder",
    "load_model",
    "marked_records",
    "merge_adapter",
]
