"""Where a tensor's elements are, and how to read any part of them. Formats are built from this."""

from ._access import COPY, PRIVATE, SHARED, Access, BatchAccess, Span
from ._byte_sources import ByteRange, ByteSource, HeaderFile, InMemory, part_of
from ._contents import (
    MAX_DEPTH,
    MAX_HEADER_BYTES,
    MAX_SHARDS,
    Contents,
    Manifest,
    first_few,
    parsing,
    read_index_file,
    warn_left_out,
)
from ._decoded import Decoded
from ._dtypes import dtype_named, is_floating, numeric_dtype
from ._entries import (
    Box,
    Strided,
    TensorEntry,
    box_shape,
    checked_sizes,
    plain_spec,
    row_major_strides,
    whole,
)
from ._folder import Folder, MissingFileError
from ._joined import Joined, TensorPiece
from ._nests import (
    GROUP_KINDS,
    MAPPING_KINDS,
    MAX_NEST_DEPTH,
    NEST_KEY,
    NEST_VERSION,
    Leaf,
    map_leaves,
)
from ._parts import Parts, contents_of_nest
from ._quantized import Quantization, Quantized, block_decoders
from ._values import Placeholder, TensorSpec, is_tensor_recipe

__all__ = [
    "COPY",
    "GROUP_KINDS",
    "MAPPING_KINDS",
    "MAX_DEPTH",
    "MAX_HEADER_BYTES",
    "MAX_NEST_DEPTH",
    "MAX_SHARDS",
    "NEST_KEY",
    "NEST_VERSION",
    "PRIVATE",
    "SHARED",
    "Access",
    "BatchAccess",
    "Box",
    "ByteRange",
    "ByteSource",
    "Contents",
    "Decoded",
    "Folder",
    "HeaderFile",
    "InMemory",
    "Joined",
    "Leaf",
    "Manifest",
    "MissingFileError",
    "Parts",
    "Placeholder",
    "Quantization",
    "Quantized",
    "Span",
    "Strided",
    "TensorEntry",
    "TensorPiece",
    "TensorSpec",
    "block_decoders",
    "box_shape",
    "checked_sizes",
    "contents_of_nest",
    "dtype_named",
    "first_few",
    "is_floating",
    "is_tensor_recipe",
    "map_leaves",
    "numeric_dtype",
    "parsing",
    "part_of",
    "plain_spec",
    "read_index_file",
    "row_major_strides",
    "warn_left_out",
    "whole",
]
