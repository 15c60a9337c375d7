"""TFRecord files of tf.train.Example.

A record is its length (8 bytes), that length's checksum (4), the data, and the data's checksum (4).
"""

import functools
import struct
from typing import Any

import numpy as np

from ..._tf_encodings import masked_crc32c, message_classes
from .._shards import Buffer, Damage, Sample
from ._format import DatasetFormat
from ._records import MAX_RESYNC_BYTES, ONLY_ZEROS, Framing, Scan, describe_foreign, record_opener

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_SHORT_BYTES = 4096
_CUT_SHORT = "the file ends in the middle of it"
_LIST_DTYPES = {"float_list": np.float32, "int64_list": np.int64}

_SCHEMA = {
    "Bytes": {"value": (1, "repeated bytes")},
    "Floats": {"value": (1, "repeated float")},
    "Ints": {"value": (1, "repeated int64")},
    "Feature": {"bytes_list": (1, "Bytes"), "float_list": (2, "Floats"), "int64_list": (3, "Ints")},
    "Entry": {"key": (1, "bytes"), "value": (2, "Feature")},
    "Features": {"feature": (1, "repeated Entry")},
    "Example": {"features": (1, "Features"), "feature_lists": (2, "bytes")},
}


@functools.cache
def load_libraries() -> tuple[Any, type[Exception]]:
    """The Example message, and the error that parsing it raises."""
    masked_crc32c(b"")
    example_type = message_classes(_SCHEMA, purpose="Reading TFRecord")["Example"]
    from google.protobuf.message import DecodeError

    return example_type, DecodeError


def _read_length(data: Buffer, position: int) -> int | None:
    length, checksum = _HEADER.unpack_from(data, position)
    return length if checksum == masked_crc32c(bytes(data[position : position + 8])) else None


def _find_header(data: Buffer, start: int) -> int | None:
    """The first sound header of a record that is neither empty nor as large as 4 GiB."""
    for base in range(start, len(data) - _HEADER.size + 1, 2**16):
        count = min(2**16, len(data) - _HEADER.size + 1 - base)
        if not np.frombuffer(data, np.uint8, count + 3, base).any():  # as after a failed copy
            continue
        lengths = np.ndarray(count, "<u8", data, base, strides=1)
        checksums = np.ndarray(count, "<u4", data, base + 8, strides=1)
        for at in np.flatnonzero((lengths > 0) & (lengths < 2**32) & (checksums > 0)).tolist():
            if _read_length(data, base + at) is not None:
                return base + at
    return None


@functools.cache
def _short_length_checksums() -> np.ndarray:
    return np.array([masked_crc32c(n.to_bytes(8, "little")) for n in range(_SHORT_BYTES)])


def _scan_short_records(data: Buffer) -> list[int]:
    """The stops of a leading run of short records, found all at once instead of in a loop."""
    count = len(data) - _HEADER.size + 1
    if count < 2**16 or _HEADER.unpack_from(data)[0] >= _SHORT_BYTES // 16:
        return []
    if _read_length(data, 0) is None:  # in zeros, every byte would be a candidate
        return []
    lengths = np.ndarray(count, "<u8", data, strides=1)
    starts = np.flatnonzero(lengths < _SHORT_BYTES)
    stated = np.ndarray(count, "<u4", data, 8, strides=1)[starts]
    starts = starts[stated == _short_length_checksums()[lengths[starts]]]
    stops = starts + lengths[starts].astype(np.int64) + _HEADER.size + _FOOTER.size
    is_chained = (starts == np.append(0, stops)[:-1]) & (stops <= len(data))
    return stops[np.logical_and.accumulate(is_chained)].tolist()


def scan(data: Buffer, left: int, as_released: bool = False) -> Scan:
    stops = _scan_short_records(data)
    damage: dict[int, Damage] = {}
    position = stops[-1] if stops else 0
    while position + _HEADER.size <= len(data):
        if (length := _read_length(data, position)) is not None:
            stop = position + _HEADER.size + length + _FOOTER.size
            if left and stop > len(data) + left:
                return Scan(stops, position, damage, _CUT_SHORT)
            if stop > len(data):
                break
        else:
            stop = _find_header(data, position + 1)
            if stop is None and left and len(data) - position < MAX_RESYNC_BYTES:
                break
            gives_up = stop is None and left and not as_released
            if gives_up and not np.frombuffer(data, np.uint8)[position:].any():
                return Scan(stops, position, damage, ONLY_ZEROS)
            foreign = not position and (stop is None or data[:3] == b"\x1f\x8b\x08")
            reason = (
                describe_foreign(data, "tfrecord") if foreign else "its length fails its checksum"
            )
            damage[len(stops)] = Damage(position, reason)
        stops.append(position := stop or len(data))
    if not left and position < len(data):
        damage[len(stops)] = Damage(position, _CUT_SHORT)
        stops.append(position := len(data))
    return Scan(stops, position, damage)


def decode(data: Buffer, start: int, stop: int) -> Sample | Damage:
    example_type, decode_error = load_libraries()
    payload = bytes(data[start + _HEADER.size : stop - _FOOTER.size])
    if stop - start < _HEADER.size + _FOOTER.size or _read_length(data, start) != len(payload):
        return Damage(start, "its length fails its checksum")
    if _FOOTER.unpack_from(data, stop - _FOOTER.size)[0] != masked_crc32c(payload):
        return Damage(start, "its data fails its checksum")
    try:
        example = example_type.FromString(payload)
    except decode_error:
        return Damage(start, "it is not a tf.train.Example")
    if example.feature_lists:
        return Damage(start, "it is a tf.train.SequenceExample, and only Example is supported")
    entries = example.features.feature
    return {entry.key.decode(errors="surrogateescape"): _convert(entry.value) for entry in entries}


def _convert(feature: Any) -> object:
    for kind, listed in feature.ListFields():
        values = listed.value
        if kind.name == "bytes_list":
            return values[0] if len(values) == 1 else list(values)
        return np.array(values, _LIST_DTYPES[kind.name])
    return None


def _recognizes(lead: bytes) -> bool:
    if len(lead) < _HEADER.size + _FOOTER.size or not 0 < _HEADER.unpack_from(lead)[0] < 2**32:
        return False
    try:
        return _read_length(lead, 0) is not None
    except ImportError:  # opening it will name the extra; this is how an Example begins
        return lead[_HEADER.size] == 0x0A


_RELEASED = Framing(functools.partial(scan, as_released=True), decode)
TFRECORD = DatasetFormat(
    "tfrecord",
    suffixes=("tfrecord", "tfrecords", "tfrec"),
    open_shard=record_opener("tfrecord", Framing(scan, decode, released=_RELEASED)),
    recognizes=_recognizes,
    load_libraries=load_libraries,
    takes_packing=True,
)
