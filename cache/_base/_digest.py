"""Short names for things that come from outside."""

import hashlib


def digest(*parts: object) -> str:
    """A name for the parts together. Cryptographic, since paths and versions come from outside."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()
