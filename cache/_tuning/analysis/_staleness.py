"""What each staleness limit would have cost in requests, and risked in answers out of date."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ._events import Questions
from ._link import Link


@dataclass(frozen=True, kw_only=True)
class StalenessOutcome:
    max_staleness: float
    revalidations: int
    wait_seconds: float  # if they were asked one after another
    outdated_answers: int  # given after the traced run had seen a newer version


def replay_questions(
    questions: Questions, limits: Iterable[float], link: Link
) -> list[StalenessOutcome]:
    order = np.lexsort((questions.time, questions.topic))
    topic, time, version = (column[order] for column in questions[:3])
    del order
    is_first = np.ones(len(topic), bool)
    is_first[1:] = topic[1:] != topic[:-1]
    firsts = np.flatnonzero(is_first)
    if len(time):
        time -= time.min()
    span = float(time.max(initial=0))
    time += topic * (2 * span + 1)  # each topic gets a stretch of one timeline to itself
    changes = (~is_first[1:] & (version[1:] != version[:-1])).any()
    outcomes = []
    for limit in limits:
        asked = _asked(time, firsts, limit if not limit or limit < span else math.inf)
        outdated = 0
        if changes and limit:
            at = np.flatnonzero(asked)
            outdated = int((np.repeat(version[at], np.diff(at, append=len(time))) != version).sum())
        count = int(asked.sum()) - len(firsts)
        outcomes.append(
            StalenessOutcome(
                max_staleness=limit,
                revalidations=count,
                wait_seconds=count * link.latency_seconds,
                outdated_answers=outdated,
            )
        )
    return outcomes


def _asked(time: np.ndarray, firsts: np.ndarray, limit: float) -> np.ndarray:
    """Which questions go to the store: `is_fresh`, applied to all topics at once."""
    asked = np.full(len(time), not limit)
    at, ends = firsts, np.append(firsts[1:], len(time))
    while limit and len(at):
        asked[at] = True
        at = np.searchsorted(time, time[at] + limit, side="right")
        at, ends = at[at < ends], ends[at < ends]
    return asked
