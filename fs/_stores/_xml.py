"""The XML in which S3 and Azure list their keys."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def parse_listing(document: bytes, *roots: str) -> "tuple[Element, str]":
    """The root element, which must have one of these names, and the prefix of all tags."""
    from xml.etree import ElementTree

    try:
        root = ElementTree.fromstring(document.strip())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(error) from None
    space, brace, name = root.tag.rpartition("}")
    if name not in roots:
        raise ValueError(f"it starts with {name[:40]!r}")
    return root, space + brace
