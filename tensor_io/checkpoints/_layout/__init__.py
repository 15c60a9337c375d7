"""Where a tensor's elements are, and how to read any part of them. Formats are built from this."""

from ._access import COPY, PRIVATE, SHARED, Access, BatchAccess, Span
from ._byte_sources import HeaderFile, Source, Window
from ._contents import MAX_DEPTH, MAX_HEADER_BYTES, Contents, parsing
from ._dtypes import dtype_named, is_floating
from ._entries import (
    Box,
    Entry,
    Strided,
    box_shape,
    checked_sizes,
    plain_spec,
    row_major_strides,
    whole,
)
from ._joined import Joined, Piece
from ._quantized import Quantization, Quantized, block_decoders
from ._values import Placeholder, TensorSpec, is_tensor_recipe

__all__ = [
    "COPY",
    "MAX_DEPTH",
    "MAX_HEADER_BYTES",
    "PRIVATE",
    "SHARED",
    "Access",
    "BatchAccess",
    "Box",
    "Contents",
    "Entry",
    "HeaderFile",
    "Joined",
    "Piece",
    "Placeholder",
    "Quantization",
    "Quantized",
    "Source",
    "Span",
    "Strided",
    "TensorSpec",
    "Window",
    "block_decoders",
    "box_shape",
    "checked_sizes",
    "dtype_named",
    "is_floating",
    "is_tensor_recipe",
    "parsing",
    "plain_spec",
    "row_major_strides",
    "whole",
]
