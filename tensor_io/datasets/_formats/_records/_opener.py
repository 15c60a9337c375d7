"""Opens a file of records, whether it is plain or compressed."""

from collections.abc import Callable

from .....fs._access import Store
from .....fs._objects import Blob
from ..._shards import Shard
from .._format import ShardOptions
from ._framing import Framing
from ._packed import PackedRecordShard
from ._plain import ReadHeader, RecordShard


def record_opener(
    name: str, framing: Framing | ReadHeader
) -> Callable[[Store, Blob, ShardOptions], Shard]:
    """A `DatasetFormat.open_shard`."""

    def open_shard(store: Store, blob: Blob, options: ShardOptions) -> Shard:
        kind = PackedRecordShard if options.packing else RecordShard
        return kind(store, blob, options, name=name, framing=framing)

    return open_shard
