"""Chat templates: Jinja from a model's publisher, run in a process with limits of its own."""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ....cache._base import ForkSafeLock, call_at_exit, start_afresh_after_forks

MAX_TEMPLATE_CHARACTERS = 2**20
MAX_SECONDS = 5  # of processor time
MAX_MEMORY_BYTES = 512 * 2**20
# What a template may write. The tokenizer then takes hundreds of bytes for each character.
MAX_OWN_CHARACTERS, MAX_GROWTH = 2**18, 8

_log = logging.getLogger("millpond.engine")

_START = """
import sys
max_bytes, sys.path[:] = int(sys.argv[1]), sys.argv[2:]
import _template_worker
_template_worker.serve(max_bytes)
"""


class ChatTemplate:
    def __init__(self, text: str, *, source: str, special_tokens: Mapping[str, str]) -> None:
        self._text, self._source, self._special_tokens = text, source, special_tokens
        if len(text) > MAX_TEMPLATE_CHARACTERS:
            raise self._failure(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")

    def render(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool) -> str:
        try:
            given = json.dumps(messages, default=_plain, skipkeys=True)
        except (ValueError, RecursionError) as cause:
            raise self._failure(f"the messages are nested without end ({cause})") from cause
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "tools": None,
            "documents": None,
        }
        request = {
            "template": self._text,
            "variables": {**self._special_tokens, **variables, "messages": json.loads(given)},
            "max_characters": MAX_OWN_CHARACTERS + MAX_GROWTH * len(given),
            "max_seconds": MAX_SECONDS,
        }
        if "error" in (reply := _worker.ask(request)):
            raise self._failure(reply["error"])
        return reply["text"]

    def _failure(self, cause: str) -> ValueError:
        return ValueError(
            f"the chat template in {self._source} failed: {cause}; "
            "change the messages, or use plain text (--raw)"
        )


def _plain(value: Any) -> object:
    """What a template would see of a value that JSON lacks. Jinja reads attributes like keys."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
    return {it: getattr(value, it) for it in names if not it.startswith("_")} or str(value)


class _Worker:
    """The process that renders for this one. It starts on first use, and again after a failure."""

    def __init__(self) -> None:
        self._lock, self._can_start = ForkSafeLock(), True
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []

    def ask(self, request: Mapping[str, Any]) -> dict[str, str]:
        with self._lock:
            # It is taken out while in use, so that an interrupted exchange is never continued.
            process = self._idle.pop() if self._idle else None
            if process is None or process.poll() is not None:
                if (process := self._start()) is None:
                    from ._template_worker import answer

                    return answer(**{k: v for k, v in request.items() if k != "max_seconds"})
                call_at_exit(self._stop_idle)
            try:
                line = _exchange(process, json.dumps(request).encode() + b"\n")
            except BaseException:
                _stop(process)
                raise
            if line.endswith(b"\n"):
                self._idle.append(process)
                return json.loads(line)
            if _stop(process) == -signal.SIGPROF:
                return {"error": f"it ran for more than {MAX_SECONDS} s"}
            return {"error": f"its process ended with status {process.returncode}"}

    def _start(self) -> "subprocess.Popen[bytes] | None":
        """None where there is no interpreter to start, as in a frozen application."""
        try:
            return _start() if self._can_start else None
        except (FileNotFoundError, PermissionError, ChildProcessError) as cause:
            _log.warning("chat templates will run without limits on time and memory: %s", cause)
            self._can_start = False
            return None

    def _stop_idle(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _start() -> "subprocess.Popen[bytes]":
    path = [*filter(None, sys.path), os.path.dirname(__file__)]
    command = [_interpreter(), "-I", "-S", "-c", _START, str(MAX_MEMORY_BYTES), *map(str, path)]
    # In its own session, so that Ctrl-C does not reach it. It ends when its stdin does.
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command,
        bufsize=0,
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    if not _exchange(process, b""):
        raise ChildProcessError(f"{command[0]} ended with status {_stop(process)}")
    return process


def _interpreter() -> str:
    """Where Python is embedded, as in uWSGI, `sys.executable` is the other program."""
    if os.path.basename(sys.executable or "").lower().startswith("python"):
        return sys.executable
    return os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))


def _exchange(process: "subprocess.Popen[bytes]", request: bytes) -> bytes:
    """One line, or what there is of it. Unbuffered, so that no forked child can flush a part."""
    assert process.stdin and process.stdout
    rest, reply = memoryview(request), bytearray()
    try:
        while rest:
            rest = rest[process.stdin.write(rest) :]
    except BrokenPipeError:
        return b""
    while not reply.endswith(b"\n") and (part := process.stdout.read(2**16)):
        reply += part
    return bytes(reply)


def _stop(process: "subprocess.Popen[bytes]") -> int:
    with process:  # which closes its pipes, and waits
        process.kill()
    return process.returncode


_worker = _Worker()
