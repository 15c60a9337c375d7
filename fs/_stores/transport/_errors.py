"""What can go wrong between the cache and a store, as `OSError`s free of credentials."""

import errno
import re
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ._redaction import redact

_TRANSIENT_STATUSES = {408, 429, *range(500, 600)}
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN}
# Every client library has its own classes for a failed network, and few derive from the built-ins.
_NETWORK_FAULT = re.compile(
    "Connect|Timeout|Disconnected|Payload|ProtocolError|NetworkError|NameResolution|ProxyError"
    "|IncompleteRead|ServiceRequestError|ServiceResponseError|ResponseStreamingError"
)
_LOGIN_FAULT = re.compile("Credential|Authentication|SSOToken|TokenRetrieval|RefreshError")
_MAX_CAUSE_LETTERS = 400
_SLIPS = (TypeError, AttributeError, NameError, AssertionError, IndexError, ArithmeticError)
_KEPT_KINDS = (FileExistsError, IsADirectoryError, NotADirectoryError)


class ObjectChangedError(OSError):
    """The store replaced or removed an object while it was open."""


class StoreUnreachableError(ConnectionError):
    """The store did not answer, or kept failing, for as long as it was worth asking."""


class TransientError(StoreUnreachableError):
    """One failed attempt, worth repeating."""

    wait_seconds = 0.0  # what the store asked for


class HiddenError(FileNotFoundError):
    """Absent, or kept from this caller. Other credentials may find it, so it is not recorded."""


def changed_error(url: str) -> ObjectChangedError:
    return ObjectChangedError(
        f"{url} was replaced or removed after its version was fixed, so reading on would mix two "
        "files; open it again to get the new version"
    )


def missing_error(url: str) -> FileNotFoundError:
    return FileNotFoundError(f"{url} does not exist; check the URL")


def status_error(
    url: str,
    status: int,
    cause: str = "",
    *,
    kind: type[OSError] | None = None,
    advice: str | None = None,
) -> OSError:
    """`cause` is in the store's words. `kind` and `advice` are for a status that misleads."""
    if status in (404, 410):
        return missing_error(url)
    if not kind and status in (401, 403):
        kind = PermissionError
    kind = kind or (TransientError if status in _TRANSIENT_STATUSES else OSError)
    if kind is PermissionError:
        said = f"HTTP {status}, {cause}" if cause else f"HTTP {status}"
        return kind(f"{url}: access denied ({said}); {advice or 'check your credentials'}")
    said = f"HTTP {status} ({cause})" if cause else f"HTTP {status}"
    return kind(f"{url}: the store answered {said}" + (f"; {advice}" if advice else ""))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error:
            yield error
            error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a library's error, wherever that library keeps it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        candidates = [getattr(cause, name, None) for name in ("status", "status_code")]
        if isinstance(response, dict):
            candidates.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        candidates += [getattr(response, "status_code", None), vars(cause).get("code")]
        for status in candidates:
            if isinstance(status, int) and 300 <= status < 600:
                return int(status)
    return None


def _is_network_fault(error: BaseException) -> bool:
    if isinstance(error, socket.gaierror) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
        return True
    return any(_NETWORK_FAULT.search(kind.__name__) for kind in type(error).__mro__)


def _translate(error: Exception, url: str) -> OSError:
    cause = " ".join(redact(str(error)).split())
    status = 403 if cause.startswith("Forbidden") else status_of(error)  # as gcsfs says it
    if status and not isinstance(error, _KEPT_KINDS):
        return status_error(url, status, cause[:_MAX_CAUSE_LETTERS])
    detail = f"{url}: {type(error).__name__}: {cause}".removesuffix(": ")
    if any(map(_is_network_fault, _causes(error))):
        return TransientError(detail)
    if isinstance(error, FileNotFoundError):
        return missing_error(url)
    if isinstance(error, PermissionError) or _LOGIN_FAULT.search(type(error).__name__):
        return PermissionError(f"{detail}; check your credentials")
    return next((kind for kind in _KEPT_KINDS if isinstance(error, kind)), OSError)(detail)


def _is_bug(error: Exception) -> bool:
    """Whether it is a slip in a program, or was raised by our own code rather than by a client."""
    if isinstance(error, OSError) or type(error).__module__ != "builtins":
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith("millpond.")
    return is_ours or isinstance(error, _SLIPS)


@contextmanager
def library_errors(url: str, *, retried: bool = False) -> Iterator[None]:
    """Around a call into a store's client. `retried` says that it has already done its retries."""
    try:
        yield
    except (ImportError, MemoryError, NotImplementedError, ObjectChangedError):
        raise
    except Exception as error:
        if _is_bug(error):
            raise
        translated = _translate(error, url)
        if retried and isinstance(translated, TransientError):
            translated = StoreUnreachableError(f"{translated}; check the network and the store")
        raise translated from None  # the original may quote a signed URL
