"""The keys that sign requests, found as s3fs finds them."""

import os
import time
from typing import Any

from ....cache._base import ForkSafeLock
from ..transport import library_errors
from ._setup import Setup, new_session
from ._signing import Keys

_REUSE_SECONDS = 30  # botocore renews keys ten minutes before they expire


class Credentials:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._lock = setup, ForkSafeLock()
        self._keys: Keys | None = None
        self._provider: Any = None  # botocore's, which renews temporary keys
        self._read_at = 0.0

    def keys(self, name: str) -> Keys:
        with self._lock:
            if not self._keys or time.monotonic() - self._read_at > _REUSE_SECONDS:
                self._keys = self._spelled_out() or self._provided(name)
                self._read_at = time.monotonic()
            return self._keys

    def forget(self) -> None:
        with self._lock:
            self._keys = self._provider = None

    def _spelled_out(self) -> Keys | None:
        options, client = self._setup.options, self._setup.client_options
        key = options.get("key") or options.get("username") or client.get("aws_access_key_id")
        if key:
            secret = options.get("secret") or options.get("password")
            secret = secret or client.get("aws_secret_access_key")
            token = options.get("token") or client.get("aws_session_token")
            if not secret:
                raise PermissionError("an S3 key was given without its secret; give both")
        elif options.get("profile") or "AWS_CREDENTIAL_EXPIRATION" in os.environ:
            return None
        else:
            key, secret = map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
            token = os.environ.get("AWS_SECURITY_TOKEN") or os.environ.get("AWS_SESSION_TOKEN")
        return Keys(key, secret, token or None) if key and secret else None

    def _provided(self, name: str) -> Keys:
        # Out of reach while in use: after a failure it is made anew, and so it is in a child
        # that was forked meanwhile, which would find its lock taken.
        provider, self._provider = self._provider, None
        session: Any = provider or new_session(self._setup.options.get("profile"))
        with library_errors(name):
            provider = provider or session.get_credentials()
            found = provider and provider.get_frozen_credentials()
        if not found:
            raise PermissionError(
                f"{name}: no AWS credentials were found; check your credentials, "
                "or set anon=True for a public bucket"
            )
        self._provider = provider
        return Keys(found.access_key, found.secret_key, found.token)
