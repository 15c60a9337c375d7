"""Stores that we ask over HTTP ourselves, rather than through their fsspec client."""

import re
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

from ._backend import Backend, Body, Request
from ._info import ObjectInfo
from ._refusals import Refusal
from ._replies import body_of
from .transport import changed_error

if TYPE_CHECKING:
    from .transport import Reply

_MAX_CORRECTIONS = 3
_VERSION_GONE = (404, 410, 412, 416)
_SECRET_NAME = re.compile("(?i)authorization|token|customer-key|^sig")


class DirectBackend(Backend):
    """Builds `open` on `get_request`. A subclass describes requests and interprets replies."""

    def ask(self, path: str, describe: Callable[[], Request | None]) -> "Reply | Refusal":
        """One attempt, and another for each refusal that `learn_from` can put right."""
        corrections = 0
        while True:
            asked_at, request = time.monotonic(), describe()
            assert request
            reply = request.send()
            if reply.status in (200, 206):
                return reply
            refusal = Refusal.of(reply, secrets=self.secrets_in(request))
            corrections += 1
            if corrections > _MAX_CORRECTIONS:
                return refusal
            if not self.learn_from(path, request, refusal, asked_at=asked_at):
                return refusal

    def require(self, path: str, describe: Callable[[], Request | None]) -> "Reply":
        answer = self.ask(path, describe)
        if isinstance(answer, Refusal):
            raise self.error_for(path, answer)
        return answer

    def learn_from(self, path: str, request: Request, refusal: Refusal, *, asked_at: float) -> bool:
        """Whether the request would now be made differently, such as with renewed credentials."""
        return False

    def error_for(self, path: str, refusal: Refusal) -> OSError:
        return refusal.error(self.describe(path))

    def is_same(self, path: str, entry: ObjectInfo, headers: Mapping[str, str]) -> bool | None:
        """Whether a reply is of the entry's version. None if it does not tell."""
        raise NotImplementedError

    def body_from(
        self, path: str, entry: ObjectInfo, start: int, stop: int | None, reply: "Reply"
    ) -> Body:
        same = self.is_same(path, entry, reply.headers)
        return body_of(reply, self.describe(path), entry, start, stop, same=same)

    def reply_of_version(self, path: str, answer: "Reply | Refusal") -> "Reply":
        """For the answer to a GET of one version."""
        if not isinstance(answer, Refusal):
            return answer
        if answer.status in _VERSION_GONE:
            raise changed_error(self.describe(path))
        raise self.error_for(path, answer)

    @property
    def holds_replies(self) -> bool:
        return False

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        answer = self.ask(path, lambda: self.get_request(path, entry, start, stop))
        return self.body_from(path, entry, start, stop, self.reply_of_version(path, answer))

    def secrets_in(self, request: Request) -> list[str]:
        """What was sent that may be a credential, and must not be quoted back in an error."""
        sent = [*request.headers.items(), *parse_qsl(urlsplit(request.url).query)]
        return [part for name, value in sent if self.may_be_secret(name) for part in _parts(value)]

    def may_be_secret(self, field: str) -> bool:
        """For the name of a header or a parameter."""
        return bool(_SECRET_NAME.search(field))


def _parts(value: str) -> list[str]:
    """The value, and what it holds after a scheme such as "Bearer" or a name such as "user="."""
    return [value, value.rpartition(" ")[2], *re.findall("=([^;, ]+)", value)]
