"""Work on the files of a tree, a few at a time."""

from collections.abc import Callable, Collection
from typing import TypeVar

from ..._base import Workers, first_done, raise_if_abandoned

FILES_AT_ONCE = 8

Result = TypeVar("Result")

_workers = Workers(32 * FILES_AT_ONCE)


def for_each_file(call: Callable[[str], Result], names: Collection[str]) -> dict[str, Result]:
    """If one call fails or the caller leaves, the others end at their next chunk or wait."""
    if len(names) < 2:
        return {name: call(name) for name in names}
    results, remaining = dict[str, Result](), iter(list(names))

    def lane() -> None:
        for name in remaining:
            raise_if_abandoned()
            results[name] = call(name)

    lanes = [_workers.submit(lane) for _ in range(min(FILES_AT_ONCE, len(names)))]
    try:
        while lanes and (ended := first_done(lanes)):
            ended.result()
            lanes.remove(ended)
    finally:
        for task in lanes:
            task.is_abandoned = True
    return {name: results[name] for name in names}
