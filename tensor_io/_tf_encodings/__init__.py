"""The encodings that TensorFlow's checkpoints, records and graphs share."""

from ._crc32c import masked_crc32c
from ._protobuf import Schema, message_classes

__all__ = ["Schema", "masked_crc32c", "message_classes"]
