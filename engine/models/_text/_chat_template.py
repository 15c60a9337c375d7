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
from ._template_files import TemplateText

MAX_TEMPLATE_CHARACTERS = 2**20
MAX_SECONDS = 5  # of processor time
MAX_MEMORY_BYTES = 512 * 2**20
# What a template may write. The tokenizer then takes hundreds of bytes for each character.
MAX_OWN_CHARACTERS, MAX_GROWTH = 2**18, 8
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_log = logging.getLogger("millpond.engine")

_START = """
import sys
max_bytes, sys.path[:] = int(sys.argv[1]), sys.argv[2:]
import _template_worker
_template_worker.serve(max_bytes)
"""


class TemplateError(ValueError):
    def __init__(self, template: TemplateText, cause: str) -> None:
        self.reason = f"the chat template in {template.source} failed: {cause}"
        super().__init__(f"{self.reason}; change the messages, or use plain text")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def render(
    template: TemplateText, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    if len(template.text) > MAX_TEMPLATE_CHARACTERS:
        raise TemplateError(template, f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
    if not all(isinstance(tool, Mapping) for tool in variables.get("tools") or ()):
        raise ValueError("tools must be a list with one JSON schema, as a dict, for each tool")
    variables = {"tools": None, "documents": None, **variables, "messages": messages}
    try:
        given = json.dumps(variables, default=_plain, skipkeys=True)
    except (ValueError, RecursionError) as cause:
        raise TemplateError(template, f"the messages are nested without end ({cause})") from cause
    plain = json.loads(given)
    if isinstance(plain["messages"], list):
        plain["messages"] = list(map(_as_templates_expect, plain["messages"]))
    request = {
        "template": template.text,
        "variables": plain,
        "max_characters": MAX_OWN_CHARACTERS + MAX_GROWTH * len(given),
        "max_seconds": MAX_SECONDS,
    }
    if "error" in (reply := _worker.ask(request)):
        raise TemplateError(template, reply["error"])
    return reply["text"]


def _as_templates_expect(message: Any) -> Any:
    """As in transformers: without null fields, and with its reasoning under the usual names."""
    if not isinstance(message, dict):
        return message
    message = {name: value for name, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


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
