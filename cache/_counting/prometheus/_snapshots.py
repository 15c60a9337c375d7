"""All metrics at one moment: as plain values, or as text for Prometheus."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from ..._settings import ConfigLike
from ._collector import CacheCollector
from ._types import Gauge, Labels, defined


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """One cell of a sampler. `counts` has one bucket for each edge, and one for all above."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]
    count: int
    sum: float


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    description: str
    labels: Labels
    cells: Mapping[Labels, Any]  # by label values: a number, a gauge's value or a `Distribution`


def collect(*, config: ConfigLike = None) -> dict[str, Snapshot]:
    """The cache's metrics and those that this process has defined, by name."""
    found = {}
    for family in CacheCollector(config=config).collect():
        labels = tuple(name for name in family.samples[0].labels if name != "le")
        found[family.name] = _snapshot(family, labels)
    for name, metric in list(defined.items()):
        if isinstance(metric, Gauge):
            cells = dict(metric._values)
            found[name] = Snapshot(
                description=metric.description, labels=metric.labels, cells=cells
            )
        else:
            found[name] = _snapshot(metric._collector.collect()[0], metric.labels)
    return found


def prometheus_text(*, config: ConfigLike = None) -> str:
    """What `collect` finds, in Prometheus's text format."""
    return generate_latest(_Everything(config)).decode()


class _Everything(Collector):
    def __init__(self, config: ConfigLike) -> None:
        self._cache = CacheCollector(config=config)

    def collect(self) -> Iterator[Family]:
        yield from self._cache.collect()
        for metric in list(defined.values()):
            yield from metric._collector.collect()


def _snapshot(family: Family, labels: Labels) -> Snapshot:
    values: dict[Labels, Any] = {}
    buckets: defaultdict[Labels, dict[float, int]] = defaultdict(dict)  # cumulative
    for sample in family.samples:
        key, part = tuple(sample.labels[name] for name in labels), sample.name[len(family.name) :]
        if part == "_bucket":
            buckets[key][float(sample.labels["le"])] = int(sample.value)
        elif part in ("", "_total", "_sum"):
            values[key] = sample.value
    for key, below in buckets.items():
        totals = list(below.values())
        values[key] = Distribution(
            edges=tuple(below)[:-1],
            counts=tuple(total - before for before, total in pairwise([0, *totals])),
            count=totals[-1],
            sum=values.get(key, float("nan")),  # Prometheus keeps no sum beside negative edges
        )
    return Snapshot(description=family.documentation, labels=labels, cells=values)
