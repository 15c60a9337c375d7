"""Which samples each rank reads in each epoch, and the saved state that marks a place in that."""

from ._epochs import Epochs, Plan, steps_of, warn_of_scan
from ._passes import Passes
from ._state import (
    PIPELINE_FORMAT,
    Anchors,
    Place,
    Position,
    Stage,
    check_reach,
    check_state_version,
    count_in,
    damaged_state,
    read_stages,
)
from ._windows import (
    MAX_WINDOW_BYTES,
    MIN_WINDOW_CHUNKS,
    UNKNOWN,
    Order,
    Share,
    Window,
    divide,
    locate,
)

__all__ = [
    "MAX_WINDOW_BYTES",
    "MIN_WINDOW_CHUNKS",
    "PIPELINE_FORMAT",
    "UNKNOWN",
    "Anchors",
    "Epochs",
    "Order",
    "Passes",
    "Place",
    "Plan",
    "Position",
    "Share",
    "Stage",
    "Window",
    "check_reach",
    "check_state_version",
    "count_in",
    "damaged_state",
    "divide",
    "locate",
    "read_stages",
    "steps_of",
    "warn_of_scan",
]
