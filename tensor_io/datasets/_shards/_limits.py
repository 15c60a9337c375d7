"""How far stored data may expand in memory, so that a small file cannot cost gigabytes."""

from ..._errors import FormatError

MAX_EXPANSION = 256  # fold
FREE_EXPANSION_BYTES = 2**28  # allowed whatever the ratio, since small files often compress well
MAX_CHUNK_SAMPLES = 2**25


def expansion_limit(stored_bytes: int) -> int:
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes)


def too_expanded(what: str, advice: str = "store it uncompressed") -> FormatError:
    return FormatError(
        f"{what} expands more than {MAX_EXPANSION}-fold and beyond "
        f"{FREE_EXPANSION_BYTES >> 20} MiB, which is the limit; {advice}"
    )
