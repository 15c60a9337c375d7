"""A block size for each part of the store, where the parts are read in different ways."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np

from ..._settings import CacheConfig, covers, prefix_for
from .. import _trace_format as form
from ._advice import WORTHWHILE_SECONDS, Advice, advise_block_size
from ._events import Events, Trace
from ._outcomes import Outcome

_MAX_PARTS = 6

Names = tuple[str, ...]  # of a prefix: the store, then folders, and perhaps a file
Study = Callable[[Trace], Sequence[Outcome]]  # gives an outcome for each block size


def advise_by_prefix(trace: Trace, config: CacheConfig, study: Study) -> list[Advice]:
    """Prefix tables, outermost first. None if one block size serves all the parts."""
    if len(parts := _parts(trace)) < 2:
        return []
    advice = dict[Names, Advice]()
    for names, objects in parts.items():
        outcomes = study(_only(trace, objects))
        if max(it.wait_seconds for it in outcomes) >= WORTHWHILE_SECONDS:  # else any size will do
            advice[names] = advise_block_size(outcomes, config)
    if len({it.value for it in advice.values()}) < 2:
        return []
    return _tables(advice, inherited=config.block_size)


def with_tables(trace: Trace, tables: Sequence[Advice]) -> Trace:
    def size_for(url: str) -> int | None:
        covering = [it for it in tables if it.prefix and covers(it.prefix, url)]
        return int(covering[-1].value) if covering else None

    objects = [
        it._replace(block_size=size_for(it.url)) if it.block_size is None else it
        for it in trace.objects
    ]
    return dataclasses.replace(trace, objects=objects)


def _parts(trace: Trace) -> dict[Names, list[int]]:
    """The objects that were read and have no table yet, divided as finely as few parts allow."""
    events, paths = trace.events, dict[int, Names]()
    is_read = np.zeros(len(trace.objects), bool)
    is_read[events.subject[events.kind <= form.MAP]] = True
    for number in np.flatnonzero(is_read).tolist():
        url, _, block_size = trace.objects[number]
        if block_size is None and (prefix := prefix_for(url)):
            scheme, mark, rest = prefix.partition("://") if "://" in prefix else ("", "", prefix)
            store, *names = rest.split("/")
            paths[number] = (scheme + mark + store, *names)
    if len(set(paths.values())) > _MAX_PARTS:
        paths = {number: path[:-1] or path for number, path in paths.items()}
    for depth in range(max(map(len, paths.values()), default=0), 0, -1):
        parts = defaultdict[Names, list[int]](list)
        for number, path in paths.items():
            parts[path[:depth]].append(number)
        if len(parts) <= _MAX_PARTS:
            return parts
    return {}


def _only(trace: Trace, objects: list[int]) -> Trace:
    events = trace.events
    wanted = (events.kind != form.LOOP) & np.isin(events.subject, objects)
    return dataclasses.replace(trace, events=Events(*(it[wanted] for it in events)), loops=[])


def _tables(advice: dict[Names, Advice], *, inherited: float) -> list[Advice]:
    """For parts that want different sizes: the fewest and widest tables that give each its own."""
    levels = zip(*advice, strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    tables, branches = list[Advice](), defaultdict[Names, dict[Names, Advice]](dict)
    for names, it in sorted(advice.items()):
        branches[names[: depth + 1]][names] = it
    for names, branch in branches.items():
        first = max(branch.values(), key=lambda it: it.value != it.current)
        if len({it.value for it in branch.values()}) > 1:
            tables += _tables(branch, inherited=inherited)
        elif first.value != inherited and any(names):
            tables.append(dataclasses.replace(first, prefix=_spelled(names)))
            if len(names) == depth:  # the folder's own files, so its table covers the rest too
                inherited = first.value
    return tables


def _spelled(names: Names) -> str:
    """A prefix that ends in a letter or digit ends a name, and any other needs its slash."""
    prefix = "/".join(names)
    return prefix if prefix[-1].isalnum() else f"{prefix}/"
