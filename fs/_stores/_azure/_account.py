"""Addresses and authorises requests to one storage account, as adlfs's client for it would."""

import base64
import hmac
import inspect
import re
import time
from collections.abc import Mapping
from email.utils import formatdate
from typing import Any, cast
from urllib.parse import quote, urlsplit

from fsspec.asyn import sync

from ....cache._base import ForkSafeLock
from ..transport import library_errors

_API_VERSION = "2021-12-02"
_SCOPE = "https://storage.azure.com/.default"
_RENEW_BEFORE_SECONDS = 300


class Account:
    def __init__(self, fs: Any) -> None:
        client = fs.service_client
        url = urlsplit(client.url)
        self._origin, self._base = f"{url.scheme}://{url.netloc}", url.path.rstrip("/")
        self._signature, self._credential, self._loop = url.query, client.credential, fs.loop
        self._token: Any = None
        self._tenant: dict[str, str] = {}
        self._moved_at = float("-inf")
        self._lock = ForkSafeLock()

    @property
    def is_understood(self) -> bool:
        """False for a credential that is a policy of the user's own making."""
        kinds = ("account_key", "signature", "get_token")
        return self._credential is None or any(hasattr(self._credential, it) for it in kinds)

    def prepare(
        self,
        method: str,
        route: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        name: str,
    ) -> tuple[str, dict[str, str]]:
        """The URL and the headers. `route` is the container, and after a slash the blob."""
        credential, path = self._credential, f"{self._base}/{quote(route)}"
        sent = {**headers, "x-ms-date": formatdate(usegmt=True), "x-ms-version": _API_VERSION}
        if hasattr(credential, "account_key"):
            sent["Authorization"] = shared_key(
                credential.account_name, credential.account_key, method, path, query, sent
            )
        elif self.uses_tokens:
            sent["Authorization"] = f"Bearer {self._bearer(name)}"
        parts = [f"{field}={quote(value, safe='')}" for field, value in query.items()]
        parts += filter(None, [getattr(credential, "signature", self._signature).lstrip("?")])
        return f"{self._origin}{path}{'?' if parts else ''}{'&'.join(parts)}", sent

    @property
    def uses_tokens(self) -> bool:
        return hasattr(self._credential, "get_token")

    def heed_challenge(self, challenge: str, *, asked_at: float) -> bool:
        """An account in another tenant names it. Whether that changed the token since then."""
        found = re.search(r"authorization_uri=https://[^/]+/([\w-]+)", challenge)
        with self._lock:
            if found and self.uses_tokens and self._tenant.get("tenant_id") != found[1]:
                self._token, self._tenant = None, {"tenant_id": found[1]}
                self._moved_at = time.monotonic()
            return self._moved_at >= asked_at

    def _bearer(self, name: str) -> str:
        if not self._origin.startswith("https://"):
            raise PermissionError(f"{name}: a token is sent only over TLS; use an https:// address")
        with self._lock:
            if not self._token or self._token.expires_on - time.time() < _RENEW_BEFORE_SECONDS:
                with library_errors(name):
                    token = self._credential.get_token(_SCOPE, **self._tenant)
                    is_async = inspect.isawaitable(token)
                    self._token = sync(self._loop, _awaited, token) if is_async else token
            return cast(Any, self._token).token


async def _awaited(result: Any) -> Any:
    return await result


def shared_key(
    account: str,
    key: str,
    method: str,
    path: str,
    query: Mapping[str, str],
    headers: Mapping[str, str],
) -> str:
    """The Authorization header for a request without a body."""
    standard = ["", "", "", "", "", "", "", headers.get("If-Match", ""), "", ""]
    lines = [method, *standard, headers.get("Range", "")]
    lines += [f"{name}:{value}" for name, value in sorted(headers.items()) if name[:5] == "x-ms-"]
    lines += [f"/{account}{path}", *(f"{name}:{value}" for name, value in sorted(query.items()))]
    try:
        secret = base64.b64decode(key)
    except ValueError:
        raise PermissionError(f"the key of {account} is not base64; check it") from None
    signature = hmac.digest(secret, "\n".join(lines).encode(), "sha256")
    return f"SharedKey {account}:{base64.b64encode(signature).decode()}"
