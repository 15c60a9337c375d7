"""What `cache du` shows: the cache's contents, added up by prefix."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from ..cache._base import format_size
from ..cache._disk import Holding
from ._terminal import print_table


def print_usage(holdings: Sequence[Holding], *, depth: int, as_json: bool) -> None:
    """A row for each name that lies `depth` levels below where the URLs part ways."""
    paths = [_segments(holding.url) for holding in holdings]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    groups: defaultdict[str, list[Holding]] = defaultdict(list)
    for path, holding in zip(paths, holdings, strict=True):
        groups["/".join(path[: shared + depth])].append(holding)
    rows = [{"prefix": prefix, **_totals(group)} for prefix, group in groups.items()]
    rows.sort(key=lambda row: (-row["disk_bytes"], row["prefix"]))
    if as_json:
        print(json.dumps({"prefixes": rows, **_totals(holdings)}))
        return
    table = [
        (*map(format_size, (row["disk_bytes"], row["held_bytes"])), row["objects"], row["prefix"])
        for row in [*rows, {"prefix": "total", **_totals(holdings)}]
    ]
    print_table([("ON DISK", "HELD", "OBJECTS", "PREFIX"), *table], align=">>><")


def _segments(url: str) -> list[str]:
    scheme, mark, rest = url.partition("://")
    host, *names = rest.split("/")
    return [scheme + mark + host, *names]


def _totals(holdings: Sequence[Holding]) -> dict[str, int]:
    return {
        "disk_bytes": sum(it.disk_bytes for it in holdings),
        "held_bytes": sum(it.disk_bytes for it in holdings if it.held_by),
        "objects": len({(it.url, it.version) for it in holdings if not it.is_copy}),
    }
