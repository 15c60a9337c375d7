"""Makes a dataset format from a way of framing records."""

from collections.abc import Callable

from .....fs._access import Store
from .....fs._objects import Blob
from ..._shards import Shard
from .._format import DatasetFormat, ShardOptions
from ._gzip import GzipRecordShard
from ._plain import Framing, RecordShard


def record_format(
    framing: Framing,
    *,
    suffixes: tuple[str, ...],
    load_libraries: Callable[[], object] | None = None,
) -> DatasetFormat:
    """The format of files that hold such records, whether plain or inside gzip."""

    def open_shard(store: Store, blob: Blob, options: ShardOptions) -> Shard:
        return (GzipRecordShard if options.gzipped else RecordShard)(store, blob, framing=framing)

    return DatasetFormat(framing.name, suffixes, open_shard, load_libraries, takes_gzip=True)
