"""Generation for any number of prompts, which take turns in a decoder's slots."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ._decoder import CHUNK_TOKENS, Decoder
from ._rules import Rules
from ._sampling import Sampler

_PADDING_WORTH_A_PASS = 16  # tokens that cost about as much as reading the weights once more


@dataclass(slots=True)
class Request:
    index: int
    ids: list[int]  # the prompt, and then what is generated. The model has yet to read the last
    count: int  # of the tokens still to come
    sampler: Sampler
    rules: Rules
    prompt_length: int

    @property
    def length(self) -> int:
        """The positions that it needs. The last token is never read."""
        return len(self.ids) + self.count - 1


def generate(
    decoder: Decoder, requests: Sequence[Request], stops: frozenset[int]
) -> Iterator[tuple[int, int]]:
    """Yields (request's index, token). A request that ends leaves its slot to the next."""
    # Longest first: neighbours can then be read together, and the last to start end soonest.
    waiting = collections.deque(sorted(requests, key=lambda each: -len(each.ids)))
    active: dict[int, Request] = {}  # by slot

    def advance(slot: int, logits: np.ndarray) -> tuple[int, int]:
        request = active[slot]
        logits = request.rules.apply(logits, request.ids, request.prompt_length)
        request.ids.append(token := request.sampler(logits))
        request.count -= 1
        if not request.count or token in stops:
            del active[slot]
        elif len(request.ids) - 1 == decoder.short_context:
            waiting.appendleft(active.pop(slot))  # to be read again, with a long text's positions
        return request.index, token

    while waiting or active:
        while waiting and len(active) < decoder.slots:
            first = min(set(range(decoder.slots)) - active.keys())
            group = [waiting.popleft()]
            while waiting and _can_join(decoder, waiting[0], group):
                if (slot := first + len(group)) in active or slot == decoder.slots:
                    break
                group.append(waiting.popleft())
            active.update(enumerate(group, first))
            prompts, reach = [np.array(it.ids) for it in group], max(it.length for it in group)
            for slot, logits in enumerate(decoder.start(prompts, first, reach), first):
                yield advance(slot, logits)
        if active:
            tokens, positions = [0] * decoder.slots, [0] * decoder.slots
            for slot, request in active.items():
                tokens[slot], positions[slot] = request.ids[-1], len(request.ids) - 1
            logits = decoder.step(tokens, positions)
            for slot in sorted(active):
                yield advance(slot, logits[slot])


def _can_join(decoder: Decoder, request: Request, group: Sequence[Request]) -> bool:
    """No token sees the padding, which comes after it."""
    longest = len(group[0].ids)
    most = _PADDING_WORTH_A_PASS if decoder.may_pad(longest) else 0
    padding = longest - len(request.ids)
    return 0 <= padding <= most and longest * (len(group) + 1) <= CHUNK_TOKENS
