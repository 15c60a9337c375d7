"""Zip archives, which may be torch.save files or .npz files."""

from ..._errors import FormatError
from .._layout import ByteSource, Contents, parsing
from ._zip import read_members


def read_contents(source: ByteSource) -> Contents:
    with parsing(source.url, "PyTorch or .npz archive"):
        members = read_members(source)
    for name in members:
        folder, _, base = name.partition("/")
        if base == "data.pkl":
            from ._torch import read_archive

            return read_archive(source.url, members, folder)
    if not members or any(name.endswith(".npy") for name in members):
        from ._numpy import read_npz

        return read_npz(source.url, members)
    kind = "a Keras archive" if "model.weights.h5" in members else "a zip archive"
    raise FormatError(
        f"{source.url} is {kind} holding {', '.join(list(members)[:3]):.200}, not a PyTorch or "
        ".npz file; unpack it, or export its weights as safetensors"
    )
