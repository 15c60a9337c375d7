"""What can go wrong between the cache and a store."""


class ObjectChangedError(OSError):
    """The store replaced an object while it was open."""
