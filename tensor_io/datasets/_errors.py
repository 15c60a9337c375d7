"""What can go wrong with a dataset."""

from .._errors import FormatError


class DamagedRecordError(FormatError):
    """A record cannot be read. The message gives its shard and offset."""


class DatasetChangedError(ValueError):
    """The shards are not those that a saved state or an index describes."""


class RandomAccessWarning(UserWarning):
    """Samples are being read in an order that fetches far more than it uses."""
