"""What `cache stats` shows: once, or again and again with rates."""

import json
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..cache._base import format_size
from ..cache._counting import mean_latency
from ..cache._disk import Maintenance, is_tree, is_whole_file
from ..cache._settings import CacheConfig
from ._terminal import one_line, print_table

_CONTENTS = ("objects", "blocks", "local_copies", "records")
_EVENTS = ("misses", "shared_hits", "requests", "retries", "revalidations", "stale_serves")
_EVENTS += ("evictions", "bypasses", "repairs")


def print_status(config: CacheConfig, *, as_json: bool) -> None:
    maintenance = Maintenance(config)
    names = [row.name for row in maintenance.rows()]
    blocks = [name for name in names if name.startswith("b-")]
    whole_files = sum(map(is_whole_file, names))
    facts = _measure(config, maintenance) | {
        "objects": len({name.rpartition("-")[0] for name in blocks}) + whole_files,
        "blocks": len(blocks),
        "local_copies": sum(map(is_tree, names)),
        "records": sum(name.startswith("r-") for name in names),
    }
    if as_json:
        print(json.dumps(facts))
    else:
        print_table([row[:2] for row in _rows(facts, facts, 1)], align="<<")


def watch_status(config: CacheConfig, *, seconds: float, as_json: bool) -> None:
    """Until Ctrl-C. A terminal is redrawn in place; a pipe gets one report after another."""
    maintenance = Maintenance(config)
    before, then = _measure(config, maintenance), time.monotonic()
    while True:
        facts, now = _measure(config, maintenance), time.monotonic()
        if as_json:
            print(json.dumps(facts))
        else:
            print(end="\x1b[H\x1b[J" if sys.stdout.isatty() else "\n")
            print_table(_rows(facts, before, max(now - then, 1e-9)), align="<<<")
        sys.stdout.flush()
        before, then = facts, now
        time.sleep(seconds)


def _measure(config: CacheConfig, maintenance: Maintenance) -> dict[str, Any]:
    counts = maintenance.counts()
    return {
        "cache_dir": str(config.cache_dir),
        "limit_bytes": maintenance.limit() or config.disk_bytes,
        "pinned_bytes": maintenance.pinned_bytes(),
        **asdict(counts),
        "mean_fetch_latency_seconds": mean_latency(counts),
    }


def _rows(
    facts: Mapping[str, Any], before: Mapping[str, Any], seconds: float
) -> list[tuple[str, str, str]]:
    """(name, total, rate since `before`)."""

    def counted(name: str, note: str = "") -> tuple[str, str, str]:
        total, rate = facts[name], (facts[name] - before[name]) / seconds
        if name.startswith("bytes_"):
            shown = format_size(total), format_size(round(rate))
        else:
            shown = f"{total:,}", f"{rate:,.1f}"
        return name.replace("_", " "), shown[0] + note, f"+{shown[1]}/s" if rate > 0 else ""

    size = f"{format_size(facts['disk_bytes'])} of {format_size(facts['limit_bytes'])}"
    if facts["pinned_bytes"]:
        size += f", {format_size(facts['pinned_bytes'])} pinned"
    reads, latency = facts["hits"] + facts["misses"], facts["mean_fetch_latency_seconds"]
    share = f" ({facts['hits'] / reads:.0%}; {facts['memory_hits']:,} in memory)" if reads else ""
    return [
        ("folder", one_line(facts["cache_dir"]), ""),
        ("size", size, ""),
        *((name.replace("_", " "), f"{facts[name]:,}", "") for name in _CONTENTS if name in facts),
        counted("hits", share),
        *map(counted, (*_EVENTS, "bytes_fetched", "bytes_served")),
        ("fetch latency", "none yet" if latency is None else f"{latency * 1000:,.1f} ms", ""),
        ("readers waited", f"{facts['wait_seconds']:,.1f} s", ""),
    ]
