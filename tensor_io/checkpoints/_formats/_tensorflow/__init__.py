"""TensorFlow's tensor bundles, and the state file that names the latest."""

from ._bundle import latest_index_name, read_bundle

__all__ = ["latest_index_name", "read_bundle"]
