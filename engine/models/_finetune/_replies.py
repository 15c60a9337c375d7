"""What a chat template shows a model before an assistant's turn, and what the model then says.

A template lays out whole chats, and says nothing about which part of the text is whose. It may also
lay out a message differently once another follows it. So each turn's prompt is rendered as it would
be for generating, and the reply is found by comparing renderings.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._text._chat_template import REASONING_FIELDS, TemplateError
from ._records import Message, function_of

Render = Callable[[Sequence[Message], bool], str]  # with the generation prompt, or without

_PROBE = "Zq7probe7qZ"
_UNITS = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # a tag is never cut in two
_THINK, _THOUGHT = "<think>", "</think>"
_LAST_TAG = re.compile(r"(<[^<>\s]*think[^<>\s]*>)\s*\Z", re.IGNORECASE)
_HIDDEN = (
    "the chat template lays out a record in a way that hides where the assistant's reply begins; "
    "check eos_token_id in generation_config.json, or give the text as a prompt and a completion"
)


class Turn(NamedTuple):
    prompt: str
    reply: str  # with the token that ends it


class Replies:
    """Finds the turns of one chat."""

    def __init__(
        self,
        render: Render,
        messages: Sequence[Message],
        *,
        stops: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        self._render, self._warn = render, warn
        self._stop = "|".join(map(re.escape, sorted(stops, key=len, reverse=True))) or "(?!)"
        self._messages = self._as_the_template_needs(messages)

    def turn(self, place: int) -> Turn:
        before, message = self._messages[:place], self._messages[place]
        prompt, whole = self._render(before, True), self._render([*before, message], False)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            reply = self._reply_in(whole, prompt, before, message)
        reply = self._with_reasoning(self._ended(reply, place), prompt, message)
        self._require_shown(before, prompt)
        self._require_said(reply, place)
        return Turn(prompt, reply)

    def laid_out(self, turn: Turn, text: str) -> str | None:
        """The reply as a longer text has it, if it is there after the very same prompt.

        Its reasoning may have been dropped, and so may end tokens after the first.
        """
        if not text.startswith(turn.prompt):
            return None
        start, reply = len(turn.prompt), turn.reply
        once = re.sub(rf"((?:{self._stop})\s*)(?:(?:{self._stop})\s*)+\Z", r"\1", reply)
        if text.startswith(reply, start):
            return reply
        if text.startswith(once, start):
            return once
        if _THOUGHT not in reply:
            return None
        after = once.rpartition(_THOUGHT)[2]
        kept = (after[cut:] for cut in range(len(after) - len(after.lstrip()) + 1))
        fitting = (it for it in kept if text.startswith(it, start))
        if turn.prompt.rstrip().endswith(_THINK) or not (found := next(fitting, None)):
            return None
        if _reasoning({"content": reply}):
            self._warn(
                "the chat template drops the reasoning of a chat's earlier turns, so it is not "
                "learned; to learn it, give each such turn a record that ends with it"
            )
        return found

    def _reply_in(self, whole: str, prompt: str, before: list[Message], message: Message) -> str:
        """Where the two lay out the earlier messages differently, or open the reply so."""
        probed = [*before[:-1], _with_probe(before[-1])]
        asked = _after_probe(self._render(probed, True))
        answered = _after_probe(self._render([*probed, message], False))
        if asked is None or answered is None:  # the last message is not shown
            shared = len(_shared_start(prompt, whole))
            asked, answered = prompt[shared:], whole[shared:]
        elif not (prompt.endswith(asked) and whole.endswith(answered)):
            raise ValueError(_HIDDEN)
        reply = answered[_header_length(asked, answered, _answer(message)) :]
        if prompt.rstrip().endswith(end := _reasoning_tags(prompt)[1]):  # it is not to reason
            own = re.split(self._stop, reply, maxsplit=1)[0]  # another prompt may follow
            reply = own.rpartition(end)[2] + reply[len(own) :]
        # A template may end every chat with instructions of its own.
        closing = _after_probe(self._render(probed, False)) or ""
        appended = re.split(self._stop, closing, maxsplit=1)[1:]
        if appended and re.sub(self._stop, "", appended[0]).strip():
            return reply.removesuffix(appended[0].lstrip())
        return reply

    def _ended(self, reply: str, place: int) -> str:
        """Up to the token at which generation stops, which may be the next turn's first."""
        message = self._messages[place]
        said = (it for it in (_answer(message), *_called(message)) if it in reply)
        end = max((reply.find(it) + len(it) for it in said), default=0)
        if stops := re.compile(rf"(?:(?:{self._stop})\s*)+").search(reply, end):
            return reply[: stops.end()]
        tail = (_answer(message) if end == len(reply.rstrip()) else reply.rstrip())[-16:]
        plain = {"role": "assistant", "content": _PROBE}
        if stop := self._stop_after(tail, place, message) or self._stop_after(_PROBE, place, plain):
            return reply.rstrip() + stop
        self._warn(
            "the chat template ends a reply with none of the model's stop tokens, so the model "
            "will not learn to stop; check eos_token_id in its generation_config.json"
        )
        return reply

    def _stop_after(self, tail: str, place: int, message: Message) -> str | None:
        """The stop token that comes after a message's last words, once another message follows."""
        role = "tool" if "tool_calls" in message else "user"
        following = self._messages[place + 1 : place + 2]
        if [it["role"] for it in following] != [role]:
            following = [{"role": role, "content": "?"}]
        try:
            longer = self._render([*self._messages[:place], message, *following], True)
        except TemplateError:
            return None
        return next(reversed(re.findall(rf"{re.escape(tail)}(\s*(?:{self._stop}))", longer)), None)

    def _with_reasoning(self, reply: str, prompt: str, message: Message) -> str:
        """Some prompts open the reasoning, though the template drops it from every message."""
        start, end = _reasoning_tags(prompt)
        if not prompt.rstrip().endswith(start):
            return reply
        if end in reply:
            return reply.lstrip().removeprefix(start).lstrip() if start in reply else reply
        if (reasoning := _reasoning(message)) and reasoning not in reply:
            return f"{reasoning}\n{end}\n\n{reply.lstrip()}"
        self._warn(
            f"the chat template opens each reply with {start}, but a record has no reasoning, so "
            "the model learns to answer without closing it; add reasoning_content, or turn "
            "thinking off with `template_options`"
        )
        return reply

    def _require_said(self, reply: str, place: int) -> None:
        message = self._messages[place]
        names = _called(message)
        if missing := [name for name in names if name not in reply]:
            raise ValueError(
                f"the chat template leaves out a record's call of {missing[0]!r:.60}; use a model "
                "whose template has tool calls, or write the call into the message's content"
            )
        answer = _answer(message)
        if (
            answer
            and answer not in reply
            and not self._is_shown(self._messages[: place + 1], False)
        ):
            if not names:
                raise ValueError("the chat template leaves out the assistant's words in a record")
            self._warn("the chat template leaves out what an assistant says beside a tool call")
        elif answer and not reply.strip():
            raise ValueError(_HIDDEN)
        if (reasoning := _reasoning(message)) and reasoning not in reply:
            self._warn("the chat template leaves out the records' reasoning, so it is not learned")
        elif reply.count(_THOUGHT) > message.get("content", "").count(_THOUGHT) > 0:
            self._warn(f"the chat template adds a {_THOUGHT} of its own; use reasoning_content")

    def _require_shown(self, before: list[Message], prompt: str) -> None:
        last = before[-1]
        if _answer(last) not in prompt and not self._is_shown(before, True):
            raise ValueError(
                f"the chat template leaves out a record's {last['role']!r:.40} message, which the "
                "assistant answers; use the roles that the template knows"
            )

    def _is_shown(self, messages: Sequence[Message], opens_reply: bool) -> bool:
        """The last one's content, which the template may have escaped or trimmed."""
        return _PROBE in self._render([*messages[:-1], _with_probe(messages[-1])], opens_reply)

    def _as_the_template_needs(self, messages: Sequence[Message]) -> list[Message]:
        """Some want a call's arguments as JSON text, some as an object, and some need content."""
        if not any("tool_calls" in it for it in messages):
            return list(messages)
        failures: list[TemplateError] = []
        usable = []
        for convert in (lambda arguments: arguments, _as_object, _as_text):
            converted, texts = [_with_arguments(it, convert) for it in messages], []
            for variant in (converted, [{"content": ""} | it for it in converted]):
                try:
                    texts.append((self._render(variant, False), variant))
                except TemplateError as failure:
                    failures.append(failure)
            if texts:  # some end a turn only if it has content
                text, variant = max(texts, key=lambda it: len(re.findall(self._stop, it[0])))
                if all(_is_written_well(it, text) for it in _arguments(variant)):
                    return variant
                usable.append(variant)
        if not usable:
            raise failures[0]
        return usable[0]


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        function = dict(function_of(call))
        function["arguments"] = convert(function.get("arguments", {}))
        calls.append({"type": "function", **call, "function": function})
    return message | {"tool_calls": calls} if calls else message


def _as_object(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _as_text(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=lambda array: array.tolist())


def _arguments(messages: Sequence[Message]) -> Iterator[Any]:
    return (it["function"]["arguments"] for m in messages for it in m.get("tool_calls", ()))


def _is_written_well(arguments: Any, text: str) -> bool:
    """Not as JSON inside JSON, nor as Python prints a dict."""
    if isinstance(arguments, str):
        return arguments in text and json.dumps(arguments, ensure_ascii=False) not in text
    return not arguments or str(arguments) not in text


def _header_length(asked: str, answered: str, answer: str) -> int:
    """Of what opens the reply in a whole chat, as far as the prompt has supplied it too."""
    supplied, limit = _UNITS.findall(asked), answered.find(answer) if answer else -1
    length = place = 0
    for unit in _UNITS.finditer(answered):
        if unit.start() == limit and not asked.startswith(answered[: unit.end()]):
            break
        if unit[0].isspace() and supplied[place : place + 1] != [unit[0]]:
            continue  # the two may well be spaced differently
        if unit[0] not in supplied[place:]:
            break
        length, place = unit.end(), supplied.index(unit[0], place) + 1
    return length


def _called(message: Mapping[str, Any]) -> list[str]:
    return [str(function_of(it).get("name", "")) for it in message.get("tool_calls", ())]


def _answer(message: Mapping[str, Any]) -> str:
    return message.get("content", "").rpartition(_THOUGHT)[2].strip()


def _reasoning(message: Mapping[str, Any]) -> str:
    given = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    within = message.get("content", "").rpartition(_THOUGHT)[0].strip().removeprefix(_THINK)
    return str(given or within).strip()


def _reasoning_tags(prompt: str) -> tuple[str, str]:
    """Those around the reasoning, spelled as the prompt does if it ends with one of them."""
    if not (found := _LAST_TAG.search(prompt)):
        return _THINK, _THOUGHT
    start = found[1].replace("</", "<").replace("END_", "START_")
    return start, start.replace("START_", "END_") if "START_" in start else f"</{start[1:]}"


def _with_probe(message: Message) -> Message:
    return message | {"content": message.get("content", "") + _PROBE}


def _after_probe(text: str) -> str | None:
    return text.rpartition(_PROBE)[2] if _PROBE in text else None


def _shared_start(first: str, second: str) -> str:
    pairs = zip(_UNITS.findall(first), _UNITS.findall(second), strict=False)
    return "".join(unit for unit, _ in itertools.takewhile(lambda it: it[0] == it[1], pairs))
