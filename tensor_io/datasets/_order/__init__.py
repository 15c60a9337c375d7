"""Which samples each rank reads in each epoch, and the saved state that marks a place in that."""

from ._epochs import Epochs, Plan
from ._passes import Passes
from ._state import (
    PIPELINE_FORMAT,
    Anchors,
    Place,
    Position,
    check_state_version,
    count_in,
    damaged_state,
    write_state,
)
from ._windows import MAX_WINDOW_BYTES, MIN_WINDOW_CHUNKS, UNKNOWN, Window

__all__ = [
    "MAX_WINDOW_BYTES",
    "MIN_WINDOW_CHUNKS",
    "PIPELINE_FORMAT",
    "UNKNOWN",
    "Anchors",
    "Epochs",
    "Passes",
    "Place",
    "Plan",
    "Position",
    "Window",
    "check_state_version",
    "count_in",
    "damaged_state",
    "write_state",
]
