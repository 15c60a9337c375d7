"""What stores have answered (versions, listings, absence), and how long that is trusted."""

from ._freshness import Answer, Freshness, OfflineError, is_fresh
from ._records import Dated, Record, Records, Topic

__all__ = ["Answer", "Dated", "Freshness", "OfflineError", "Record", "Records", "Topic", "is_fresh"]
