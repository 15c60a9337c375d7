"""Tells a reply that has stalled, or only trickles, from one that is slow."""

import time

from ._errors import TransientError

SILENCE_SECONDS = 15.0
_LEAST_RATE, _MOST_DEMANDED_RATE, _SHARE_OF_USUAL = 1_000, 100_000, 0.01  # bytes a second
_TELLING_BYTES = 2**20


class Pace:
    """What one store's replies have to deliver in each stretch of `seconds` spent waiting.

    A reply that has begun gets only `midway_seconds`: less, if asking for the rest is cheap.
    """

    def __init__(self, seconds: float, midway_seconds: float | None = None) -> None:
        self.seconds, self._usual_rate = seconds, 0.0
        self._midway_seconds, self._lenient_until = midway_seconds or seconds, 0.0

    def seconds_midway(self) -> float:
        """For a request made now. After a stall it is the full time: the store may need that."""
        return self.seconds if time.monotonic() < self._lenient_until else self._midway_seconds

    def note_reply(self, received: int, waited: float) -> None:
        if received >= _TELLING_BYTES and waited:
            self._usual_rate = received / waited

    def least_rate(self) -> float:
        return min(max(self._usual_rate * _SHARE_OF_USUAL, _LEAST_RATE), _MOST_DEMANDED_RATE)

    def check(self, received: int, seconds: float, name: str) -> None:
        if received < self.least_rate() * seconds:
            self._lenient_until = time.monotonic() + self.seconds
            self._usual_rate = 0.0  # the whole link may have slowed down
            sent = f"only {received} bytes" if received else "nothing"
            raise StallError(f"{name}: the store sent {sent} in {seconds:g} s")


class StallError(TransientError):
    """What came with it does not count as progress."""
