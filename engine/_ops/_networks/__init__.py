"""The layers of neural networks, most of them single ops so that one kernel can do each."""

from ._activations import ACTIVATE, GELU_CUBIC, GELU_SCALE, activate, elu, gelu, leaky_relu, silu
from ._attention import ATTENTION, CACHED_ATTENTION, ROPE, attention, cached_attention, rope
from ._convolution import avg_pool, conv, max_pool, offset_keys
from ._embedding import EMBEDDING, embedding
from ._linear import LINEAR, bias_add, linear
from ._normalization import NORMALIZE, batch_norm, layer_norm, rms_norm
from ._quantized import (
    ENCODINGS,
    QUANTIZED_ROWS,
    QuantizedWeight,
    decoded_shape,
    encoding_of,
    quantized_rows,
)
from ._softmax import (
    TOKEN_LOSSES,
    check_labels,
    log_softmax,
    one_hot,
    softmax,
    sparse_softmax_cross_entropy,
    token_losses,
)

__all__ = [
    "ACTIVATE",
    "ATTENTION",
    "CACHED_ATTENTION",
    "EMBEDDING",
    "ENCODINGS",
    "GELU_CUBIC",
    "GELU_SCALE",
    "LINEAR",
    "NORMALIZE",
    "QUANTIZED_ROWS",
    "ROPE",
    "TOKEN_LOSSES",
    "QuantizedWeight",
    "activate",
    "attention",
    "avg_pool",
    "batch_norm",
    "bias_add",
    "cached_attention",
    "check_labels",
    "conv",
    "decoded_shape",
    "elu",
    "embedding",
    "encoding_of",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool",
    "offset_keys",
    "one_hot",
    "quantized_rows",
    "rms_norm",
    "rope",
    "silu",
    "softmax",
    "sparse_softmax_cross_entropy",
    "token_losses",
]
