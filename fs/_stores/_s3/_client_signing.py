"""Requests that s3fs's own client addresses and signs, but does not send.

This serves access points, directory buckets, users' own sessions and older signatures. It costs
milliseconds for each request.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fsspec.asyn import sync

from ....cache._base import ForkSafeLock, start_afresh_after_forks
from ..transport import library_errors
from ._setup import Setup

_OPERATIONS = ("GetObject", "HeadObject", "ListObjectsV2", "ListObjectVersions")


class _Prepared(Exception):
    """Carries a request out of the client, at the moment when it would be sent."""


def _hand_over(request: Any, **_: Any) -> None:
    raise _Prepared(request)


class ClientSigner:
    def __init__(self, setup: Setup, build: Callable[..., Any]) -> None:
        self._setup, self._build, self._lock = setup, build, ForkSafeLock()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._clients: dict[str | None, Any] = {}  # by the region that the store has named

    def prepare(
        self,
        method: str,
        bucket: str,
        key: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        *,
        region: str | None,
        name: str,
    ) -> tuple[str, dict[str, str]]:
        """The URL and the headers."""
        arguments = self._setup.arguments(listing=not key) | {"Bucket": bucket}
        for field, value in {**query, **headers}.items():
            argument = "".join(word[0].upper() + word[1:] for word in field.split("-"))
            if argument not in ("ListType", "Versions"):
                arguments[argument] = int(value) if argument == "MaxKeys" else value
        if key:
            operation, arguments["Key"] = f"{method.lower()}_object", key
        else:
            operation = "list_object_versions" if "versions" in query else "list_objects_v2"
        with library_errors(name):
            fs = self._client(region)
            try:
                sync(fs.loop, getattr(fs.s3, operation), **arguments)
            except _Prepared as prepared:
                (request,) = prepared.args
            except Exception:
                self._clients.pop(region, None)  # a new one looks for credentials again
                raise
            else:
                raise OSError("a hook on the session answers requests itself; remove it")
        return request.url, {
            field: value.decode() if isinstance(value, bytes) else value
            for field, value in request.headers.items()
        }

    def _client(self, region: str | None) -> Any:
        with self._lock:
            if region not in self._clients:
                moved = {"region_name": region} if region else {}
                fs = self._build(client_kwargs={**self._setup.client_options, **moved})
                for operation in _OPERATIONS:
                    fs.s3.meta.events.register_last(f"before-send.s3.{operation}", _hand_over)
                self._clients[region] = fs
            return self._clients[region]
