"""What the shared tier holds.

    millpond-v1/XX/b-KEY-INDEX           a block, then the xxh3_128 of its name and its bytes
    millpond-v1/XX/b-KEY-INDEX.claimN    "OWNER BEAT": a host is fetching that block

KEY is a digest of the object's identity, its version and the block size, and XX is how it starts.
So an entry never changes, and needs no invalidation. Names of any other form are not ours.
"""

import re

from xxhash import xxh3_128

ROOT = "millpond-v1"
CHECKSUM_BYTES = 16
OUR_NAME = re.compile(
    rf"{ROOT}/[0-9a-f]{{2}}/b-[0-9a-f]{{32}}-\d+(?P<leftover>\.claim\d|\.draft\w+)?"
)


def entry_name(block_name: str) -> str:
    return f"{ROOT}/{block_name[2:4]}/{block_name}"


def claim_name(entry: str, turn: int) -> str:
    return f"{entry}.claim{turn}"


def pack(name: str, block: bytes) -> bytes:
    return block + _checksum(name, block)


def unpack(name: str, stored: bytes, length: int) -> bytes | None:
    """None if it is damaged."""
    block = stored[:length]
    return block if stored[length:] == _checksum(name, block) else None


def _checksum(name: str, block: bytes) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(block)
    return checksum.digest()
