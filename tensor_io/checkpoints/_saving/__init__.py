"""Writing safetensors, so that a reader sees the old checkpoint or the new one."""

from ._background import Background
from ._manager import CheckpointManager
from ._publish import Destination
from ._save import metadata_text, save_checkpoint, shard_limit
from ._shard_writer import OutputShard, Slot, checked_slot, planned_shards

__all__ = [
    "Background",
    "CheckpointManager",
    "Destination",
    "OutputShard",
    "Slot",
    "checked_slot",
    "metadata_text",
    "planned_shards",
    "save_checkpoint",
    "shard_limit",
]
