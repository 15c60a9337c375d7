"""Counters, gauges and samplers that a program defines for itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import prometheus_client
from prometheus_client.core import Metric as Family

from ..._base import ForkSafeLock

RESERVED_PREFIX = "millpond_"
_MAX_LABELS, _MAX_BUCKETS = 2, 1000

Labels = tuple[str, ...]
GaugeValue = bool | int | float | str

defined: dict[str, "Metric"] = {}
_defining = ForkSafeLock()


class Metric(ABC):
    """Registered with prometheus_client's default registry until it is deleted."""

    def __init__(self, name: str, description: str, labels: Sequence[str]) -> None:
        self.name, self.description = name, description
        self.labels: Labels = (labels,) if isinstance(labels, str) else tuple(labels)
        if len(set(self.labels)) != len(self.labels) or len(self.labels) > _MAX_LABELS:
            raise ValueError(f"{name} has the labels {self.labels}; give at most 2, and no repeats")
        if not name or name.startswith(RESERVED_PREFIX):
            raise ValueError(f"a metric cannot be named {name!r}; choose another name")
        self._collector = self._make_collector()
        with _defining:
            if name in defined:
                raise ValueError(f"a metric named {name} exists; delete it or choose another name")
            prometheus_client.REGISTRY.register(self._collector)
            defined[name] = self

    def delete(self) -> None:
        """Leave the metric out of all later collections, and free its name."""
        with _defining:
            if defined.get(self.name) is self:
                del defined[self.name]
                prometheus_client.REGISTRY.unregister(self._collector)

    @abstractmethod
    def _make_collector(self) -> Any: ...

    def _key(self, values: Sequence[object]) -> Labels:
        if len(values) != len(self.labels):
            raise ValueError(
                f"{self.name} got {len(values)} label values; give one for each of {self.labels}"
            )
        return tuple(map(str, values))

    def _cell(self, values: Sequence[object]) -> Any:
        key = self._key(values)
        return self._collector.labels(*key) if key else self._collector


class Counter(Metric):
    """A number that only grows."""

    def __init__(self, name: str, description: str, *, labels: Sequence[str] = ()) -> None:
        super().__init__(name, description, labels)

    def increment(self, amount: float = 1, *label_values: object) -> None:
        if not amount >= 0:
            raise ValueError(f"{self.name} cannot grow by {amount}; add 0 or more, or use a Gauge")
        self._cell(label_values).inc(amount)

    def _make_collector(self) -> Any:
        return prometheus_client.Counter(self.name, self.description, self.labels, registry=None)


class Sampler(Metric):
    """A histogram. A value falls in the first bucket whose edge it does not exceed."""

    def __init__(
        self, name: str, description: str, *, buckets: Iterable[float], labels: Sequence[str] = ()
    ) -> None:
        self.buckets = edges = tuple(map(float, buckets))
        if not (0 < len(edges) <= _MAX_BUCKETS and all(a < b for a, b in pairwise(edges))):
            raise ValueError(f"{name} needs 1 to {_MAX_BUCKETS} bucket edges, in rising order")
        super().__init__(name, description, labels)

    def add(self, value: float, *label_values: object) -> None:
        if math.isnan(value):
            raise ValueError(f"{self.name} cannot sample NaN; leave the value out")
        self._cell(label_values).observe(value)

    def _make_collector(self) -> Any:
        return prometheus_client.Histogram(
            self.name, self.description, self.labels, buckets=self.buckets, registry=None
        )


class Gauge(Metric):
    """The last value set. Prometheus, which has only numbers, sees text as a `value` label."""

    def __init__(self, name: str, description: str, *, labels: Sequence[str] = ()) -> None:
        self._values: dict[Labels, GaugeValue] = {}
        super().__init__(name, description, labels)

    def set(self, value: GaugeValue, *label_values: object) -> None:
        is_plain = isinstance(value, GaugeValue)
        self._values[self._key(label_values)] = value if is_plain else float(value)

    def _make_collector(self) -> Any:
        return _GaugeCollector(self)


class _GaugeCollector:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge

    def collect(self) -> list[Family]:
        gauge = self._gauge
        family = Family(gauge.name, gauge.description, "gauge")
        for key, value in list(gauge._values.items()):
            labels = dict(zip(gauge.labels, key, strict=True))
            if isinstance(value, str):
                family.add_sample(gauge.name, labels | {"value": value}, 1)
            else:
                family.add_sample(gauge.name, labels, float(value))
        return [family]


def exponential_buckets(*, scale: float, growth: float, count: int) -> list[float]:
    """`count` edges: `scale`, `scale * growth`, and so on."""
    if not (scale > 0 and growth > 1 and 0 < count <= _MAX_BUCKETS):
        raise ValueError(
            f"scale is {scale}, growth {growth} and count {count}; "
            f"set scale above 0, growth above 1, and count from 1 to {_MAX_BUCKETS}"
        )
    return [float(scale * growth**power) for power in range(count)]
