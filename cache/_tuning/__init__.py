"""Traces of reads. `analysis` replays them, and stands apart because it needs NumPy."""

from ._recorder import FileTrace, Recorder

__all__ = ["FileTrace", "Recorder"]
