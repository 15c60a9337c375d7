"""An open checkpoint: the one loader behind every format."""

import difflib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from ....cache._blocks import ReadAhead, RunningTotal
from ....fs._objects import Blob
from .._layout import COPY, PRIVATE, SHARED, Contents, TensorEntry, TensorSpec, whole
from ._batches import Part, Reading, read_all
from ._expansion import require_bounded
from ._frameworks import exporter, floating_dtype, gpu_number, read_only
from ._restoring import restored
from ._slicing import rank_box, read_indexed

if TYPE_CHECKING:
    from ._gpu import GpuLoader

Framework = Literal["numpy", "torch", "jax"]
ByteProgress = Callable[[int, int], None]  # (done, total)
SplitAxis = int | Callable[[str], int | None]

_STREAM_AHEAD_BYTES = 512 * 2**20


class Checkpoint(Mapping[str, np.ndarray]):
    """Tensors by name, each fetched when it is asked for. Made by `open_checkpoint`.

    Arrays are read-only, and stay valid after `close`. Safe across threads and forks.
    """

    def __init__(
        self,
        contents: Contents,
        *,
        url: str,
        version: str,
        blobs: Sequence[Blob],
        prefetch_bytes: int,
        mmap: bool,
    ) -> None:
        self._contents, self._url, self._version, self._blobs = contents, url, version, blobs
        self._prefetch_bytes = prefetch_bytes
        self._access = SHARED if mmap else COPY
        self._ahead: ReadAhead | None = None
        self._steps: dict[str, int] = {}  # each tensor's place in its order
        self._closed = False

    @property
    def version(self) -> str:
        """Opaque text that changes when any of the checkpoint's files does."""
        return self._version

    @cached_property
    def specs(self) -> Mapping[str, TensorSpec]:
        """Every tensor's dtype and shape, from the headers alone."""
        return {name: entry.spec for name, entry in self._contents.entries(self).items()}

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        """The values that are not tensors, such as a step or hyperparameters."""
        return self._contents.metadata()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._read(name, dequantize=True)

    def slice(self, name: str) -> "TensorSlicer":
        """Index the result as an array, and only the blocks holding those elements are fetched."""
        return TensorSlicer(self, name)

    def load(
        self,
        names: str | Iterable[str] | None = None,
        *,
        framework: Framework = "numpy",
        device: object = None,
        dtype: Any = None,
        rank: int = 0,
        world_size: int = 1,
        split_axis: SplitAxis = 0,
        dequantize: bool = True,
    ) -> dict[str, Any]:
        """The named tensors, or all of them, fetched concurrently.

        `dtype` converts the floating-point tensors. Each of `world_size` ranks gets its part along
        `split_axis`, which may be a function from a name to an axis or None; a tensor without that
        axis comes whole. With `dequantize=False` a quantized tensor is its stored bytes.
        On a `device` such as "cuda:0", CuPy's arrays stand for NumPy's.
        """
        gpu = gpu_number(framework, device)
        export, reading = exporter(framework, gpu), self._reading(framework, dtype)
        parts = self._parts(names, rank, world_size, split_axis, dequantize)
        self._require_bounded(
            parts.values(), converts=dtype is not None or gpu is not None or framework == "jax"
        )
        with self._cancelling_on_error():
            if loader := _gpu_loader(gpu, framework, reading):
                return loader.load(parts, window_bytes=self._prefetch_bytes)
            arrays = read_all(parts, reading, window_bytes=self._prefetch_bytes)
        # On this thread, since the frameworks' modes are per thread.
        return {name: export(arrays.pop(name), name) for name in parts}

    def stream(
        self,
        names: str | Iterable[str] | None = None,
        *,
        framework: Framework = "numpy",
        device: object = None,
        dtype: Any = None,
        rank: int = 0,
        world_size: int = 1,
        split_axis: SplitAxis = 0,
        dequantize: bool = True,
    ) -> Generator[tuple[str, Any], None, None]:
        """As `load`, but yields (name, tensor) pairs, and fetches only a bounded way ahead."""
        gpu = gpu_number(framework, device)
        export, reading = exporter(framework, gpu), self._reading(framework, dtype)
        loader = _gpu_loader(gpu, framework, reading)
        parts = self._parts(names, rank, world_size, split_axis, dequantize)
        self._require_bounded(parts.values(), converts=True)  # a stream is rarely just held
        window_bytes = min(self._prefetch_bytes, _STREAM_AHEAD_BYTES)

        def pairs() -> Generator[tuple[str, Any], None, None]:
            with self._cancelling_on_error():
                ahead = ReadAhead((entry.spans(box) for entry, box in parts.values()), window_bytes)
                for step, (name, part) in enumerate(parts.items()):
                    self._require_open()
                    room = self._blobs[0].unmapped_bytes if self._blobs else window_bytes
                    ahead.window_bytes = int(min(window_bytes, room))  # less what the caller keeps
                    ahead.reach(step)
                    if loader:
                        yield name, loader.load({name: part}, window_bytes=window_bytes)[name]
                    else:
                        yield name, export(reading.read(part), name)

        return pairs()

    def restore(self, *, framework: Framework | None = None) -> Any:
        """The nest of tensors and plain values that was saved, or else the tensors by name.

        Tensors are of `framework`, or else of the one that saved each. They are on the CPU, and
        writing to them does not change the checkpoint.
        """
        self._require_open()
        reading = Reading(self._access if self._access.copy else PRIVATE, None)
        with self._cancelling_on_error():
            nest = self._contents.nest(self._url)
            check = partial(self._require_bounded, converts=framework == "jax")
            return restored(nest, framework, reading, check, window_bytes=self._prefetch_bytes)

    def close(self) -> None:
        """Stop fetching ahead, and refuse further reads."""
        self._closed, self._ahead = True, None
        self._cancel_prefetch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.names)

    def __len__(self) -> int:
        return len(self._contents.names)

    # Mapping's own versions of these would fetch tensors.
    def __contains__(self, name: object) -> bool:
        return name in self._contents.names

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors at {self._url}>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_ahead": None}

    def _read(self, name: str, *, dequantize: bool) -> np.ndarray:
        entry = self._entries([name])[name]
        entry = entry if dequantize else entry.packed()
        box = whole(entry.spec.shape)
        self._require_bounded([(entry, box)], converts=False)
        if self._ahead and name in self._steps:
            self._ahead.reach(self._steps[name])
        if len(spans := list(entry.spans(box))) > 1:
            ReadAhead([spans], self._prefetch_bytes).reach(0)
        return read_only(entry.read(box, self._access))

    def _prefetch(self, names: Iterable[str], *, progress: ByteProgress | None = None) -> int:
        """Start fetching tensors in the order that `self[name]` will read. Returns their bytes."""
        entries = self._entries(names)
        steps = [list(entry.spans(whole(entry.spec.shape))) for entry in entries.values()]
        total = sum(span.stop - span.start for spans in steps for span in spans)
        self._steps = {name: step for step, name in enumerate(entries)}
        count = progress and RunningTotal(total, progress)
        self._ahead = ReadAhead(steps, self._prefetch_bytes, progress=count)
        self._ahead.reach(0)
        return total

    def _entries(self, names: Iterable[str]) -> dict[str, TensorEntry]:
        self._require_open()
        names = list(names)
        for name in names:
            if name not in self:
                nearest = difflib.get_close_matches(str(name), list(self)[:2000], n=1, cutoff=0.7)
                advice = f"did you mean {nearest[0]!r}?" if nearest else "see .specs and .metadata"
                raise KeyError(f"{self._url} has no tensor {name!r}; {advice}")
        return self._contents.entries(names)

    def _require_bounded(self, parts: Iterable[Part], *, converts: bool) -> None:
        copies = converts or self._access.copy
        require_bounded(parts, file_bytes=self._file_bytes, url=self._url, copies=copies)

    @cached_property
    def _file_bytes(self) -> int:
        return sum(blob.size for blob in self._blobs)

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"{self._url} was closed; open it again to read more tensors")

    def _cancel_prefetch(self) -> None:
        for blob in self._blobs:
            blob.cancel_prefetch()

    def _parts(
        self,
        names: str | Iterable[str] | None,
        rank: int,
        world_size: int,
        split_axis: SplitAxis,
        dequantize: bool,
    ) -> dict[str, Part]:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank is {rank} and world_size {world_size}; use 0 <= rank < size")
        wanted = self if names is None else [names] if isinstance(names, str) else names
        parts = {}
        for name, entry in self._entries(wanted).items():
            entry = entry if dequantize else entry.packed()
            axis = split_axis(name) if callable(split_axis) else split_axis
            parts[name] = entry, rank_box(entry.spec.shape, axis, rank=rank, world_size=world_size)
        return parts

    def _reading(self, framework: str, dtype: Any) -> Reading:
        # Other frameworks may write to what they are given.
        access = self._access if framework == "numpy" or self._access.copy else PRIVATE
        return Reading(access, None if dtype is None else floating_dtype(dtype))

    @contextmanager
    def _cancelling_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # also Ctrl-C, or a stream that was left early
            self._cancel_prefetch()
            raise


def _gpu_loader(gpu: int | None, framework: str, reading: Reading) -> "GpuLoader | None":
    if gpu is None or framework == "jax":
        return None
    from ._gpu import GpuLoader

    return GpuLoader(
        gpu, framework, Reading(COPY if reading.access.copy else SHARED, reading.floats)
    )


class TensorSlicer:
    """One tensor, unread until it is indexed."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint = checkpoint
        self._entry = checkpoint._entries([name])[name]
        self.dtype, self.shape = self._entry.spec.dtype, self._entry.spec.shape

    def __getitem__(self, index: Any) -> np.ndarray:
        owner = self._checkpoint
        owner._require_open()
        return read_only(
            read_indexed(self._entry, index, owner._access, window_bytes=owner._prefetch_bytes)
        )


class CheckpointInternals:
    """What models and commands need of an open checkpoint, beyond its public members.

    Tensors are given as they are stored, so a quantized one is its packed bytes.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @property
    def url(self) -> str:
        return self._checkpoint._url

    @property
    def format(self) -> str:
        """The name of the format that holds the tensors, such as "gguf"."""
        return self._checkpoint._contents.format

    @property
    def contents(self) -> Contents:
        return self._checkpoint._contents

    def entry(self, name: str) -> TensorEntry:
        """Where the tensor's bytes are, for reading it in parts."""
        return self._checkpoint._entries([name])[name].packed()

    def read(self, name: str) -> np.ndarray:
        return self._checkpoint._read(name, dequantize=False)

    def prefetch(self, names: Iterable[str], *, progress: ByteProgress | None = None) -> int:
        """Start fetching tensors in the order in which they will be read. Returns their bytes."""
        return self._checkpoint._prefetch(names, progress=progress)

    def require_open(self) -> None:
        self._checkpoint._require_open()
