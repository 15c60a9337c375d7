"""Importing TensorFlow's frozen graphs, without TensorFlow."""

from ._importer import import_graph_def

__all__ = ["import_graph_def"]
