"""libcurl, as curl_cffi ships it, called so that Python has no part in moving bytes.

curl_cffi's own classes run a Python callback for each TLS record and each header line, and give
up the GIL for every option that they set. Beside a thread that computes, each such step waits 5 ms.
Here libcurl writes into C memory streams, and only the calls that do real work give up the GIL.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import byref, c_char_p, c_int, c_int64, c_long, c_size_t, c_void_p
from typing import Any

from curl_cffi import CurlHttpVersion, CurlInfo, CurlMOpt, CurlOpt, ffi, lib

_ERROR_BYTES, _RECEIVE_BYTES, _SEND_BYTES = 256, 2**17, 2**20
_URL, _HEADERS = int(CurlOpt.URL), int(CurlOpt.HTTPHEADER)
_NO_ARGUMENT = c_void_p(None)

Options = Mapping[int, int | bytes | None]


def _bind(name: str, result: Any, *arguments: Any, is_slow: bool = False) -> Callable[..., Any]:
    address = int(ffi.cast("uintptr_t", ffi.addressof(lib, name)))
    return (ctypes.CFUNCTYPE if is_slow else ctypes.PYFUNCTYPE)(result, *arguments)(address)


def _bind_c(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.PyDLL(None)))


class _Message(ctypes.Structure):
    _fields_ = (("kind", c_int), ("handle", c_void_p), ("code", c_int))


_new_easy = _bind("curl_easy_init", c_void_p)
_free_easy = _bind("curl_easy_cleanup", None, c_void_p)
_reset_easy = _bind("curl_easy_reset", None, c_void_p)
_set_easy = _bind("_curl_easy_setopt", c_int, c_void_p, c_int, c_void_p)
_get_info = _bind("curl_easy_getinfo", c_int, c_void_p, c_int, c_void_p)
_describe = _bind("curl_easy_strerror", c_char_p, c_int)
_append = _bind("curl_slist_append", c_void_p, c_void_p, c_char_p)
_free_list = _bind("curl_slist_free_all", None, c_void_p)
_new_multi = _bind("curl_multi_init", c_void_p)
_free_multi = _bind("curl_multi_cleanup", c_int, c_void_p)
_set_multi = _bind("_curl_multi_setopt", c_int, c_void_p, c_int, c_void_p)
_add = _bind("curl_multi_add_handle", c_int, c_void_p, c_void_p)
_remove = _bind("curl_multi_remove_handle", c_int, c_void_p, c_void_p)
_next_message = _bind("curl_multi_info_read", ctypes.POINTER(_Message), c_void_p, c_void_p)
_wake = _bind("curl_multi_wakeup", c_int, c_void_p)
_perform = _bind("curl_multi_perform", c_int, c_void_p, c_void_p, is_slow=True)
_poll = _bind("curl_multi_poll", c_int, c_void_p, c_void_p, c_int, c_int, c_void_p, is_slow=True)
_open_stream = _bind_c("open_memstream", c_void_p, c_void_p, c_void_p)
_flush = _bind_c("fflush", c_int, c_void_p)
_rewind = _bind_c("rewind", None, c_void_p)
_close_stream = _bind_c("fclose", c_int, c_void_p)
_free = _bind_c("free", None, c_void_p)


def _release_with(owner: object, release: Callable[..., object], *handles: object) -> None:
    """Never in a forked child, where closing a connection would end the parent's TLS session."""
    made_in, current = os.getpid(), os.getpid
    weakref.finalize(owner, lambda: current() == made_in and release(*handles)).atexit = False


def _required(handle: int | None) -> int:
    if not handle:
        raise OSError("no connection can be opened; the process is out of memory or open files")
    return handle


class Spool:
    """A growing buffer that C code writes to."""

    def __init__(self) -> None:
        self._start, self._size = c_void_p(), c_size_t()
        self.stream = _required(_open_stream(byref(self._start), byref(self._size)))
        _release_with(self, self._close, self.stream, self._start, self._size)

    @staticmethod
    def _close(stream: int, start: c_void_p, _size_is_written_to: c_size_t) -> None:
        _close_stream(stream)
        _free(start)

    def measure(self) -> int:
        _flush(self.stream)
        return self._size.value

    def view(self) -> memoryview:
        """Valid until libcurl next runs."""
        size = self.measure()
        return memoryview(ffi.buffer(ffi.cast("char *", self._start.value or 0), size))

    def copy(self) -> bytes:
        size = self.measure()
        return ctypes.string_at(self._start, size) if size else b""

    def empty(self) -> None:
        _rewind(self.stream)


class Transfer:
    """One request at a time, whose reply collects in `head` and `body`."""

    def __init__(self) -> None:
        self.head, self.body = Spool(), Spool()
        self.handle = _required(_new_easy())
        self._cause = ctypes.create_string_buffer(_ERROR_BYTES)
        self._lists: dict[int, int | None] = {}
        self._options: Options | None = None
        self._method, self._max_bytes = "", 0
        self._sent: bytes | None = None  # libcurl reads it in place
        _release_with(self, self._close, self.handle, self._lists, self._cause)

    @staticmethod
    def _close(handle: int, lists: dict[int, int | None], _cause_is_written_to: object) -> None:
        _free_easy(handle)
        for entries in lists.values():
            _free_list(entries)

    def configure(self, options: Options, addresses: bytes | None) -> None:
        """Free when `options` is the very object that was given last."""
        if options is not self._options:
            _reset_easy(self.handle)
            self._options, self._method, self._max_bytes = None, "", 0
            for option, value in (_ALWAYS | dict(options)).items():
                self._set(option, value)
            _set_easy(self.handle, CurlOpt.HEADERDATA, self.head.stream)
            _set_easy(self.handle, CurlOpt.WRITEDATA, self.body.stream)
            _set_easy(self.handle, CurlOpt.ERRORBUFFER, self._cause)
            self._set_list(CurlOpt.RESOLVE, [addresses] if addresses else [])
            self._options = options

    def prepare(
        self, method: str, url: bytes, header_lines: Iterable[bytes], body: bytes | None = None
    ) -> None:
        if body is not None:
            self._sent = body
            self._set(CurlOpt.CUSTOMREQUEST, method.encode())
            self._set(CurlOpt.NOBODY, 0)
            self._set(CurlOpt.UPLOAD_BUFFERSIZE, _SEND_BYTES)
            self._set(CurlOpt.POSTFIELDSIZE_LARGE, len(body))
            self._set(CurlOpt.POSTFIELDS, body)
            header_lines = [*header_lines, b"Content-Type:", b"Expect:"]  # a form's, by default
        elif method != self._method:
            self._set({"GET": CurlOpt.HTTPGET, "HEAD": CurlOpt.NOBODY}[method], 1)
            self._method = method
        if _set_easy(self.handle, _URL, url):
            raise OSError("the URL is too long")
        self._set_list(_HEADERS, header_lines)
        self.head.empty()
        self.body.empty()

    @property
    def has_body(self) -> bool:
        return self._sent is not None

    def forget_body(self) -> None:
        """Once the request has stopped."""
        _reset_easy(self.handle)
        self._options = self._sent = None

    def sent_bytes(self) -> int:
        _get_info(self.handle, CurlInfo.SIZE_UPLOAD_T, byref(count := c_int64()))
        return count.value

    def limit(self, max_bytes: int) -> None:
        """A longer body fails, before it is received if its length is stated."""
        if max_bytes != self._max_bytes:
            self._set(CurlOpt.MAXFILESIZE, max_bytes)
            self._max_bytes = max_bytes

    def explain(self, code: int) -> str:
        return (self._cause.value or _describe(code)).decode(errors="replace")

    def _set(self, option: int, value: int | bytes | None) -> None:
        argument = byref(c_long(value)) if isinstance(value, int) else value or _NO_ARGUMENT
        if code := _set_easy(self.handle, option, b"" if value == b"" else argument):
            raise OSError(f"libcurl refuses {CurlOpt(option).name}: {_describe(code).decode()}")

    def _set_list(self, option: int, lines: Iterable[bytes]) -> None:
        entries = None
        for line in lines:
            entries = _append(entries, line)
        _set_easy(self.handle, option, entries)
        old, self._lists[option] = self._lists.get(option), entries
        _free_list(old)


class Driver:
    """Runs transfers, and keeps their connections. For one thread at a time, but for `wake`."""

    def __init__(self, *, kept_connections: int) -> None:
        self._handle = _required(_new_multi())
        self._running: dict[int, Transfer] = {}
        self._count = byref(c_int())
        _set_multi(self._handle, CurlMOpt.MAXCONNECTS, byref(c_long(kept_connections)))
        _release_with(self, self._close, self._handle, self._running)

    @staticmethod
    def _close(handle: int, running: dict[int, Transfer]) -> None:
        for transfer in running:
            _remove(handle, transfer)
        _free_multi(handle)

    def start(self, transfer: Transfer) -> None:
        self._running[transfer.handle] = transfer
        _add(self._handle, transfer.handle)

    def stop(self, transfer: Transfer) -> None:
        """Closes the connection, unless the reply is complete."""
        _remove(self._handle, transfer.handle)
        self._running.pop(transfer.handle, None)

    def advance(self) -> Iterator[tuple[Transfer, int]]:
        """Move what can move at once. Gives the transfers that ended, with libcurl's code."""
        _perform(self._handle, self._count)
        while message := _next_message(self._handle, self._count):
            transfer, code = self._running[message[0].handle], message[0].code
            self.stop(transfer)
            yield transfer, code

    def wait(self, seconds: float) -> None:
        _poll(self._handle, None, 0, round(seconds * 1000), None)

    def wake(self) -> None:
        _wake(self._handle)


_ALWAYS: dict[int, int | bytes | None] = {
    CurlOpt.PROTOCOLS_STR: b"http,https",  # a redirect must not lead to a local file
    CurlOpt.HTTP_VERSION: CurlHttpVersion.V1_1,  # stores limit each connection's speed
    CurlOpt.NOSIGNAL: 1,
    CurlOpt.PATH_AS_IS: 1,
    CurlOpt.SUPPRESS_CONNECT_HEADERS: 1,
    CurlOpt.HTTP_CONTENT_DECODING: 0,
    CurlOpt.BUFFERSIZE: _RECEIVE_BYTES,
    CurlOpt.TCP_KEEPALIVE: 1,
    CurlOpt.NOPROXY: b"",  # the route has decided
}


def options_for(
    *,
    proxy: str | None,
    roots: str | None,
    client_cert: tuple[str, str | None] | None,
    connect_seconds: float,
) -> Options:
    """`roots` is a file or a folder of trusted certificates; None trusts anyone."""
    options: dict[int, int | bytes | None] = {
        CurlOpt.PROXY: (proxy or "").encode(),
        CurlOpt.CONNECTTIMEOUT_MS: round(connect_seconds * 1000),
    }
    if roots is None:
        options |= {CurlOpt.SSL_VERIFYPEER: 0, CurlOpt.SSL_VERIFYHOST: 0}
        options |= {CurlOpt.PROXY_SSL_VERIFYPEER: 0, CurlOpt.PROXY_SSL_VERIFYHOST: 0}
    else:
        path = os.fsencode(roots)
        file, folder = (None, path) if os.path.isdir(path) else (path, None)
        options |= {CurlOpt.CAINFO: file, CurlOpt.CAPATH: folder}
        options |= {CurlOpt.PROXY_CAINFO: file, CurlOpt.PROXY_CAPATH: folder}
    if client_cert:
        options[CurlOpt.SSLCERT] = os.fsencode(client_cert[0])
        options[CurlOpt.SSLKEY] = os.fsencode(client_cert[1] or client_cert[0])
    return options
