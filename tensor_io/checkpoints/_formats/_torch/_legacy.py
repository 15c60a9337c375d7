"""torch.save before 1.6: five pickles, then each storage after a count of its elements."""

from ...._errors import FormatError
from ...._validation import DamageError, TruncationError, expect, require
from ..._layout import MAX_HEADER_BYTES, ByteRange, ByteSource, Contents, HeaderFile, parsing
from ._archive import bind_tensors
from ._unpickle import Unpickled

_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8


def read_legacy(source: ByteSource) -> Contents:
    head = source.read(0, 32)
    if _MAGIC.to_bytes(10, "little") not in head and b"%d" % _MAGIC not in head:
        raise FormatError(
            f"{source.url} is a plain Python pickle, not a torch.save file; "
            "save its tensors with torch.save or as safetensors"
        )
    with parsing(source.url, "PyTorch file"):
        file = HeaderFile(source, budget=MAX_HEADER_BYTES)
        _, _, _, pickle, keys = (Unpickled(file) for _ in range(5))
        position, sources = file.tell(), {}
        for key in expect(keys.value, list | tuple, "its list of storages"):
            storage = require(pickle.storages, expect(key, str, "a storage's key"))
            size = storage.count * storage.dtype.itemsize
            sources[key] = ByteRange(source, position + _COUNT_BYTES, size)
            position += _COUNT_BYTES + size
        if position > source.size:
            raise TruncationError(f"its storages end at byte {position:,} of {source.size:,}")
        # With the counts unread, the end is the one check that the offsets are right.
        if position < source.size and source.read(position, position + 1) not in (b"\x80", b"L"):
            raise DamageError(f"its storages end at byte {position:,} of {source.size:,}")
        return bind_tensors(pickle, source, lambda storage: require(sources, storage.key))
