"""Renders chat templates. It runs as a program of its own, so it imports nothing of millpond's.

Jinja's sandbox keeps a template from files and modules, but not from asking for any amount of time
or memory. Only the system can bound those, and only for a whole process.

Each line of stdin is a request, and each line of stdout its reply, both in JSON.
"""

import functools
import json
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML's characters alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(8)
def _compile(text: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    sandbox.filters["tojson"] = _to_json
    names = {"raise_exception": _raise_exception, "strftime_now": time.strftime}
    return sandbox.from_string(text, names)


def answer(template: str, variables: dict[str, Any], max_characters: int) -> dict[str, str]:
    pieces, length = [], 0
    try:
        for piece in _compile(template).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > max_characters:
                return {"error": f"it wrote more than {max_characters:,} characters"}
        return {"text": "".join(pieces)}
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # a template can raise whatever Python's operators can
        return {"error": f"{error!s:.300}"}


def serve(max_bytes: int) -> None:
    with suppress(ValueError, OSError):  # there is a lower limit already, or this system has none
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    # The timer's signal must end the process, whatever the parent did with it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    print(flush=True)  # ready
    for line in sys.stdin.buffer:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, request.pop("max_seconds"))
        print(json.dumps(answer(**request)), flush=True)
