"""Which samples each rank reads in each epoch, and the saved state that marks a place in that."""

from ._epochs import Epochs, Plan
from ._state import Anchors, Place, Position, damaged_state, write_state
from ._windows import MAX_WINDOW_BYTES, MIN_WINDOW_CHUNKS, UNKNOWN, Window

__all__ = [
    "MAX_WINDOW_BYTES",
    "MIN_WINDOW_CHUNKS",
    "UNKNOWN",
    "Anchors",
    "Epochs",
    "Place",
    "Plan",
    "Position",
    "Window",
    "damaged_state",
    "write_state",
]
