"""Chat templates: Jinja from a model's publisher, run in a sandbox and within limits."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_TEMPLATE_CHARACTERS = 2**20
MAX_TEXT_CHARACTERS = 2**26
MAX_SECONDS = 5  # of this thread's processor time
_MAX_INTEGER_BITS = 4096


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
            too_large = bits > _MAX_INTEGER_BITS
        else:
            a, b = (len(x) if isinstance(x, Sized) else x for x in (left, right))
            is_sequence = isinstance(left, Sized) or isinstance(right, Sized)
            too_large = is_sequence and (a * b if operator == "*" else a + b) > MAX_TEXT_CHARACTERS
        if too_large:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML's characters alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@contextmanager
def _time_limit() -> Iterator[None]:
    """Jinja's sandbox has no hook in its loops, so the template's lines are traced."""
    deadline, outer = time.thread_time() + MAX_SECONDS, sys.gettrace()

    def check(frame: FrameType, event: str, argument: object) -> Any:
        if time.thread_time() > deadline:
            raise SecurityError(f"it ran for more than {MAX_SECONDS} s")
        return check

    sys.settrace(lambda frame, *_: check if frame.f_code.co_filename == "<template>" else None)
    try:
        yield
    finally:
        sys.settrace(outer)


class ChatTemplate:
    def __init__(self, text: str, *, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _raise_exception, "strftime_now": time.strftime}
        with self._reporting():
            if len(text) > MAX_TEMPLATE_CHARACTERS:
                raise SecurityError(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
            self._template = sandbox.from_string(text, {**special_tokens, **names})

    def render(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool) -> str:
        pieces, length = [], 0
        with self._reporting(), _time_limit():
            for piece in self._template.generate(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            ):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_TEXT_CHARACTERS:
                    raise SecurityError(f"it wrote more than {MAX_TEXT_CHARACTERS:,} characters")
        return "".join(pieces)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # a template can raise whatever Python's operators can
            raise ValueError(
                f"the chat template in {self._source} failed: {cause!s:.300}; "
                "change the messages, or use plain text (--raw)"
            ) from cause
