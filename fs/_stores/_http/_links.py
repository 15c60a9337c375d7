"""A page of links as a folder, with the names that fsspec's client gives its entries."""

import re
from urllib.parse import urlsplit

_ANCHOR = re.compile(r"""<a\s(?:[^<>]*?\s)?href=["']([^"']+)""", re.IGNORECASE)
_BARE_URL = re.compile(r"https?://[\w@:%+.~#?&/=-]+", re.ASCII)


def links_under(folder: str, page: str, *, bare_urls: bool) -> set[str]:
    base, parts, found = f"{folder.rstrip('/')}/", urlsplit(folder), set[str]()
    for link in _ANCHOR.findall(page) + (_BARE_URL.findall(page) if bare_urls else []):
        if link[0] == "/" and link != "/":
            link = f"{parts.scheme}://{parts.netloc}{link}"
        if not link.startswith(("http://", "https://")):
            if link.rstrip("/") != "..":
                found.add(base + link.lstrip("/"))
        elif link.partition(":")[2].startswith(base.partition(":")[2]):
            found.add(link)
    return found
