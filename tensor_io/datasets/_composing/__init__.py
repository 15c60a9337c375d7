"""Pipelines, which can only be read in order: filtered, packed and mixed."""

from ._loader import PipelineLoader
from ._mix import Mix
from ._pack import Pack
from ._plan import Node
from ._sources import Source
from ._steps import Steps

__all__ = ["Mix", "Node", "Pack", "PipelineLoader", "Source", "Steps"]
