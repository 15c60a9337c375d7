"""One version of an object as one ordinary file, which local copies link to and readers read.

    t-KEY-file/data       the object's bytes, written from the start on
    t-KEY-file/sums       "sums 1 " and the entry's name, then a u64 xxh3 of each piece written
    t-KEY-file/t-TREE     an empty file for each tree that links to `data`
    t-KEY-file/manifest   as a tree's, listing no files

Every read is checked against `sums`, so a file that is unfinished or damaged still serves its
good pieces. Release 0.1.0 takes the entry for a tree, and so counts it and heeds its lease.
"""

import os

from .._base import is_readable
from ._entry_file import PIECE_BYTES, DamageError, Trailer, piece_digests

DATA, SUMS = "data", "sums"
_SUFFIX = "-file"
_PIECES_A_READ = 16


def whole_file_name(key: str) -> str:
    return f"t-{key}{_SUFFIX}"


def is_whole_file(name: str) -> bool:
    return name.endswith(_SUFFIX)


def is_tree(name: str) -> bool:
    return name.startswith("t-") and not is_whole_file(name)


def trees_using(path: str) -> list[str]:
    try:
        return list(filter(is_tree, os.listdir(path)))
    except OSError:
        return []


def sums_header(name: str) -> bytes:
    return f"sums 1 {name}".encode()


def sums_offset(name: str, position: int) -> int:
    """Where the sums end that cover the object up to `position`."""
    return len(sums_header(name)) + 8 * -(-position // PIECE_BYTES)


def reaches(entries: str, name: str, stop: int) -> bool:
    """Whether the file has been written up to this byte."""
    path = f"{entries}{name}/{SUMS}"
    try:  # asked first, since a miss is the usual case and raising costs more than asking
        return is_readable(path) and os.stat(path).st_size >= sums_offset(name, stop)
    except OSError:
        return False


def read_sums(descriptor: int, name: str, start: int, stop: int) -> Trailer:
    """What vouches for a range that begins on a piece's edge, and ends on one or with the file."""
    first, last = sums_offset(name, start), sums_offset(name, stop)
    pieces, header = os.pread(descriptor, last - first, first), sums_header(name)
    if len(pieces) != last - first or os.pread(descriptor, len(header), 0) != header:
        raise DamageError("its checksums are cut short, or are another file's")
    return Trailer(stop - start, 0, None, pieces, "", offset=start)


def is_sound(entries: str, name: str) -> bool:
    """Whether all that has been written of the file passes its checksums."""
    try:
        with (
            open(f"{entries}{name}/{DATA}", "rb") as data,
            open(f"{entries}{name}/{SUMS}", "rb") as sums,
        ):
            if sums.read(len(header := sums_header(name))) != header:
                return False
            while expected := sums.read(8 * _PIECES_A_READ):
                if piece_digests(data.read(len(expected) // 8 * PIECE_BYTES)) != expected:
                    return False
    except OSError:
        return False
    return True
