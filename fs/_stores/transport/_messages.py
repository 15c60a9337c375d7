"""The heads of requests and replies, and what libcurl's failures mean."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ._errors import TransientError
from ._redaction import redact

_DEFAULT_HEADERS = {"accept-encoding": b"Accept-Encoding: identity"}
_DEFAULT_HEADERS["user-agent"] = b"User-Agent: millpond"
# libcurl's codes for a name, a connection, a handshake or a reply that failed part of the way.
_NETWORK_FAULTS = {5, 6, 7, 8, 18, 28, 35, 52, 55, 56, 97}
UNTRUSTED, _UNREADABLE_CERTIFICATES = 60, {58, 77}


class Headers(Mapping[str, str]):
    """Found in any letter case. Repeated ones are joined by commas, and cookies by line breaks."""

    def __init__(self, lines: list[str]) -> None:
        self._values = values = dict[str, str]()
        for line in lines:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip(" \t")
            if values.setdefault(name, value) != value:
                values[name] += f"\n{value}" if name == "set-cookie" else f", {value}"

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name.lower(), default)

    def __contains__(self, name: object) -> bool:
        return str(name).lower() in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Head(NamedTuple):
    status: int
    headers: Headers

    @property
    def length(self) -> int | None:
        length = self.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None


def parse_head(received: bytes) -> Head | None:
    """None until the final reply's head is complete. libcurl has checked the status lines."""
    for head in received.replace(b"\r", b"").decode("latin-1").split("\n\n")[:-1]:
        first, *lines = head.split("\n")
        if (status := int(first.split()[1][:3])) >= 200:
            return Head(status, Headers(lines))
    return None


def header_lines(headers: Mapping[str, str], name: str) -> list[bytes]:
    lines = dict(_DEFAULT_HEADERS)
    for header, value in headers.items():
        line = f"{header}: {value}" if value != "" else f"{header};"  # libcurl's way to say empty
        if "\n" in line or "\r" in line or "\0" in line:
            raise OSError(f"{name}: the header {header!r} holds a line break; remove it")
        lines[header.lower()] = line.encode(errors="surrogateescape")
    return list(lines.values())


def transfer_error(name: str, code: int, cause: str) -> OSError:
    detail = f"{name}: {redact(cause)}"
    if code in _NETWORK_FAULTS:
        return TransientError(detail)
    if code == UNTRUSTED:
        return OSError(
            f"{detail}; if the store has a private certificate authority, name its file in "
            "SSL_CERT_FILE, or in AWS_CA_BUNDLE for S3"
        )
    is_ours = code in _UNREADABLE_CERTIFICATES
    return OSError(f"{detail}; check the {'certificate files' if is_ours else 'URL'}")
