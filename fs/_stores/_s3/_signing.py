"""AWS Signature Version 4.

botocore's signer takes longer than fetching a small object does.
"""

import hashlib
import hmac
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

BODY_HEADER = "X-Amz-Content-SHA256"
_NO_BODY = hashlib.sha256().hexdigest()


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(...)"


def signed_headers(
    method: str,
    host: str,
    path: str,
    query: str,
    headers: Mapping[str, str],
    *,
    keys: Keys,
    region: str,
    stamp: str,
) -> dict[str, str]:
    """`path` and `query` are as sent: escaped, and the query sorted. `stamp` is in UTC.

    A request with a body says in BODY_HEADER what stands for it.
    """
    sent = {BODY_HEADER: _NO_BODY, **headers, "X-Amz-Date": stamp}
    if keys.token:
        sent["X-Amz-Security-Token"] = keys.token
    fields = sorted([("host", host), *[(name.lower(), value) for name, value in sent.items()]])
    names = ";".join([name for name, _ in fields])
    lines = "".join([f"{name}:{' '.join(value.split())}\n" for name, value in fields])
    request = f"{method}\n{path}\n{query}\n{lines}\n{names}\n{sent[BODY_HEADER]}"
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = _signer(keys.secret_key, scope).copy()
    signature.update(text.encode())
    sent["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hexdigest()}"
    )
    return sent


@lru_cache(64)
def _signer(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
