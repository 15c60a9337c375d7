"""From what the user names to a dataset's shards: which files, and in what format."""

from ._files import Found, Request, find_shards

__all__ = ["Found", "Request", "find_shards"]
