"""Pipelines whose length is not known in advance: filtered, packed and mixed."""

from ._loader import PipelineLoader
from ._nodes import Mix, Node, Pack, Source, Steps

__all__ = ["Mix", "Node", "Pack", "PipelineLoader", "Source", "Steps"]
