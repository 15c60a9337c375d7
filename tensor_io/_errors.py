"""What can be wrong with the bytes of a file."""


class FormatError(ValueError):
    """A file is damaged, beyond a limit, or not in a format that millpond reads."""
