"""Tells a reply that has stalled, or only trickles, from one that is slow."""

from ._errors import TransientError

SILENCE_SECONDS = 15.0
_LEAST_RATE, _MOST_DEMANDED_RATE, _SHARE_OF_USUAL = 1_000, 100_000, 0.01  # bytes a second
_TELLING_BYTES = 2**20


class Pace:
    """What one store's replies have to deliver in each stretch of `seconds` spent waiting."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._usual_rate = seconds, 0.0

    def note_reply(self, received: int, waited: float) -> None:
        if received >= _TELLING_BYTES and waited:
            self._usual_rate = received / waited

    def check(self, received: int, name: str) -> None:
        rate = min(max(self._usual_rate * _SHARE_OF_USUAL, _LEAST_RATE), _MOST_DEMANDED_RATE)
        if received < rate * self.seconds:
            self._usual_rate = 0.0  # the whole link may have slowed down
            sent = f"only {received} bytes" if received else "nothing"
            raise StallError(f"{name}: the store sent {sent} in {self.seconds:g} s")


class StallError(TransientError):
    """What came with it does not count as progress."""
