"""A plain folder: each file is one sample."""

from ....fs._access import Store
from ....fs._objects import Blob
from .._shards import Chunk, Cursor, Damage, Recent, Sample, Shard, Summary
from ._format import DatasetFormat


class FileShard(Shard):
    min_chunk_weight = 2**18  # each costs a request, so a window holds 256 at most

    def __init__(self, store: Store, blob: Blob, *, name: str) -> None:
        super().__init__(store, blob, layout="files")
        self._name = name

    @property
    def chunk_count(self) -> int:
        return 1

    def extent(self, chunk: int) -> tuple[int, int]:
        return 0, self.blob.size

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, None]:
        data = cursor.carry if cursor else self.blob.read(0, self.blob.size)
        return Chunk(
            1, lambda places: [{"__key__": self._name, "data": data} for _ in places]
        ), None

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        return self._load(chunk, None)[0].take(ordinals)

    def known_summary(self) -> Summary:
        return self._summarize()

    def _summarize(self) -> Summary:
        return {"counts": [1]}


FILES = DatasetFormat(
    "files",
    suffixes=(),
    open_shard=lambda store, blob, options: FileShard(store, blob, name=options.name),
)
