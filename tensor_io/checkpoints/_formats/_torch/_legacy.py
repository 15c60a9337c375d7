"""torch.save before 1.6: five pickles, then each storage after a count of its elements."""

from ...._errors import FormatError
from ..._layout import MAX_HEADER_BYTES, ByteRange, ByteSource, Contents, HeaderFile, parsing
from ._archive import bind_tensors
from ._unpickle import Unpickled

_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8


def is_legacy(source: ByteSource) -> bool:
    return _MAGIC.to_bytes(10, "little") in source.read(0, 32)


def read_contents(source: ByteSource) -> Contents:
    if not is_legacy(source):
        raise FormatError(
            f"{source.url} is a plain Python pickle, not a torch.save file; "
            "save its tensors with torch.save or as safetensors"
        )
    with parsing(source.url, "PyTorch file"):
        file = HeaderFile(source, budget=MAX_HEADER_BYTES)
        _, _, _, pickle, keys = (Unpickled(file) for _ in range(5))
        position, sources = file.tell(), {}
        for key in keys.value:
            storage = pickle.storages[key]
            size = storage.count * storage.dtype.itemsize
            sources[key] = ByteRange(source, position + _COUNT_BYTES, size)
            position += _COUNT_BYTES + size
        if position > source.size:
            raise EOFError(f"its storages end at byte {position:,} of {source.size:,}")
        # With the counts unread, the end is the one check that the offsets are right.
        if position < source.size and source.read(position, position + 1) != b"\x80":
            raise ValueError(f"its storages end at byte {position:,} of {source.size:,}")
        return bind_tensors(pickle, lambda storage: sources[storage.key])
