"""Which URLs a `[prefix."..."]` table applies to."""

import os
import re

from ._spellings import main_scheme, without_prefix

_REVISION = re.compile(r"@[^/]+")


def _plain(url: str) -> str:
    """One spelling for each place."""
    url = without_prefix(url.strip())
    scheme, mark, rest = url.partition("://")
    if not mark:
        return os.path.expanduser(url)
    scheme = main_scheme(scheme.lower())
    if scheme == "hf":
        return f"hf://{_REVISION.sub('', rest, count=1)}"
    return rest if scheme == "file" else f"{scheme}://{rest.lstrip('/')}"


def parse_prefix(value: object, *, where: str) -> str:
    text = str(value)
    if re.search(r"[?#]|://[^/]*@", text):  # not quoted, since it may hold a credential
        raise ValueError(f"a prefix{where} has a user or a query; give only the store and the path")
    prefix = _plain(text)
    if "*" in prefix or not ("://" in prefix or prefix.startswith("/")):
        raise ValueError(
            f"the prefix {text!r}{where} is not the start of a URL or of an absolute path; "
            'write it with no wildcards, as in [prefix."s3://bucket/data/"]'
        )
    if prefix.startswith("hf://") and "@" in text:
        raise ValueError(f"the prefix {text!r}{where} names a revision; leave that out")
    return prefix


def prefix_for(url: str) -> str | None:
    """The URL as a prefix table would be named for it, or None if none can be."""
    try:
        return parse_prefix(_plain(url), where="")
    except ValueError:
        return None


def covers(prefix: str, url: str) -> bool:
    """A prefix that ends in a letter or digit ends a name: "data" does not cover "database"."""
    return f"{_plain(url)}/".startswith(f"{prefix}/" if prefix[-1].isalnum() else prefix)


def lies_under(prefix: str, folder: str) -> bool:
    return prefix.startswith(f"{_plain(folder).rstrip('/')}/")
