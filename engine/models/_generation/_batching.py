"""Generation for any number of prompts, which take turns in a decoder's slots."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ... import _ops
from ._decoder import CHUNK_TOKENS, Decoder
from ._sampling import Sampler

_PADDING_WORTH_A_PASS = 16  # tokens that cost about as much as reading the weights once more


@dataclass(slots=True)
class Request:
    index: int
    prompt: np.ndarray
    count: int  # of the tokens still to come
    sampler: Sampler
    token: int = 0  # the latest, which the model has yet to read
    position: int = 0  # where it goes

    @property
    def length(self) -> int:
        """The positions that it needs, if asked at the start. The last token is never read."""
        return len(self.prompt) + self.count - 1


def generate(
    decoder: Decoder, requests: Sequence[Request], stops: frozenset[int]
) -> Iterator[tuple[int, int]]:
    """Yields (request's index, token). A request that ends leaves its slot to the next."""
    # Longest first: neighbours can then be read together, and the last to start end soonest.
    waiting = collections.deque(sorted(requests, key=lambda each: -len(each.prompt)))
    active: dict[int, Request] = {}  # by slot

    def advance(slot: int, logits: np.ndarray, position: int) -> tuple[int, int]:
        request = active[slot]
        request.token, request.position = request.sampler(logits), position
        request.count -= 1
        if not request.count or request.token in stops:
            del active[slot]
        return request.index, request.token

    while waiting or active:
        while waiting and len(active) < decoder.slots:
            first = min(set(range(decoder.slots)) - active.keys())
            group = [waiting.popleft()]
            while waiting and _can_join(waiting[0], group):
                if (slot := first + len(group)) in active or slot == decoder.slots:
                    break
                group.append(waiting.popleft())
            active.update(enumerate(group, first))
            for slot, logits in enumerate(_read_prompts(decoder, group, first), first):
                yield advance(slot, logits, len(active[slot].prompt))
        if active:
            tokens, positions = [0] * decoder.slots, [0] * decoder.slots
            for slot, request in active.items():
                tokens[slot], positions[slot] = request.token, request.position
            logits = decoder.step(tokens, positions)
            for slot in sorted(active):
                yield advance(slot, logits[slot], positions[slot] + 1)


def _can_join(request: Request, group: Sequence[Request]) -> bool:
    longest = len(group[0].prompt)
    padding = longest - len(request.prompt)
    return padding <= _PADDING_WORTH_A_PASS and longest * (len(group) + 1) <= CHUNK_TOKENS


def _read_prompts(decoder: Decoder, group: Sequence[Request], first_slot: int) -> np.ndarray:
    """The logits that follow each prompt. No token sees the padding, which comes after it."""
    lengths = np.array([len(request.prompt) for request in group])
    ids = np.zeros((len(group), lengths[0]), np.int64)
    for row, request in zip(ids, group, strict=True):
        row[: len(request.prompt)] = request.prompt
    (hidden,) = collections.deque(decoder.read(ids, first_slot), maxlen=1)
    count, tokens, width = hidden.shape
    ends = np.arange(count) * tokens + (lengths - 1) % CHUNK_TOKENS
    return decoder.logits(_ops.take(hidden.reshape(-1, width), ends, axis=0))
