"""The layouts in which people keep training records, each read as a text, a chat or token ids."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Message = dict[str, Any]

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TEXT_FIELDS = ("text", "txt")
_TOKEN_FIELDS = ("input_ids", "data")
_COMPLETIONS = ("completion", "response")
_QUESTIONS = {"instruction": ("output", "response"), "question": ("answer",)}
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_ROLES = {  # ShareGPT's, and those of its kin
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


class Text(NamedTuple):
    prompt: str | None  # which is not learned
    text: str


class Chat(NamedTuple):
    messages: list[Message]
    learned: list[int]  # the places of the messages that are
    options: dict[str, Any]  # for the template, the tools among them


class TokenIds(NamedTuple):
    ids: list[int]
    learned: list[bool]


class RecordReader(NamedTuple):
    field: str | None = None
    has_template: bool = True
    as_chat: bool = False  # whether a prompt and its completion are two turns
    prefers_text: bool = False  # to the layouts that the first release did not know

    def read(self, record: Mapping[str, Any]) -> Text | Chat | TokenIds:
        # Spreadsheets' headers come in any case. An exact name wins.
        fields = {str(name).strip().lower(): it for name, it in record.items()} | dict(record)
        if self.field is not None:
            if (name := self.field if self.field in fields else self.field.lower()) not in fields:
                raise _missing(record, f"{self.field} field")
            return self._value(name, fields)
        ends = [name for name in _COMPLETIONS if "prompt" in fields and name in fields]
        known = [*_CHAT_FIELDS, *_QUESTIONS, *_TEXT_FIELDS, *_TOKEN_FIELDS]
        if ends == ["response"]:
            known.insert(len(_CHAT_FIELDS), "prompt")
        if self.prefers_text:
            known = ["messages", *_TEXT_FIELDS, *known]
        present = [name for name in known if self._has(name, fields)]
        if "completion" in ends:
            present.insert(0 if fields["completion"] is not None else len(present), "prompt")
        if not present:
            raise _missing(record, "messages, text, instruction or prompt field that it knows")
        match next((name for name in present if fields[name] is not None), present[0]):
            case "prompt":
                return self._completion(fields["prompt"], fields[ends[0]], fields)
            case name if name in _QUESTIONS:
                return self._instruction(name, fields)
            case name:
                return self._value(name, fields)

    def _has(self, name: str, fields: Mapping[str, Any]) -> bool:
        return name in fields and any(it in fields for it in _QUESTIONS.get(name, [name]))

    def _value(self, name: str, fields: Mapping[str, Any]) -> Text | Chat | TokenIds:
        value = fields[name]
        if name in _CHAT_FIELDS and isinstance(value, str) and value.lstrip().startswith("["):
            value = _from_json(value, name)
        if isinstance(value, np.ndarray) or (
            isinstance(value, list) and value and not isinstance(value[0], dict | str)
        ):
            return _token_ids(value, fields)
        if isinstance(value, list):
            return _chat(value, fields)
        return Text(None, "" if value is None else _text(value))

    def _completion(self, prompt: Any, completion: Any, fields: Mapping[str, Any]) -> Text | Chat:
        if completion is None:
            return Text(None, "")
        if not (self.as_chat or isinstance(prompt, list) or isinstance(completion, list)):
            return Text(_words(prompt), _words(completion))
        if not isinstance(prompt, list):
            prompt = [{"role": "user", "content": _words(prompt)}]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": _words(completion)}]
        return _chat(prompt + completion, fields, learned_from=len(prompt))

    def _instruction(self, name: str, fields: Mapping[str, Any]) -> Text | Chat:
        """Alpaca's layout, with Dolly's context and LLaMA-Factory's history."""
        answer = next(fields[it] for it in _QUESTIONS[name] if it in fields)
        if answer is None or not _words(answer).strip():
            return Text(None, "")
        parts = (_words(fields.get(it)) for it in (name, "input", "context"))
        pairs = fields.get("history") or []
        pairs = _from_json(pairs, "history") if isinstance(pairs, str) else pairs
        if not isinstance(pairs, list) or any(
            not isinstance(it, list) or len(it) != 2 for it in pairs
        ):
            raise ValueError(f"a record has {pairs!r:.80} as its history; give pairs of texts")
        pairs = [*pairs, ["\n\n".join(part for part in parts if part.strip()), answer]]
        texts = [_words(text) for pair in pairs for text in pair]
        if not self.has_template:
            before = filter(None, [_words(fields.get("system")), *texts[:-1]])
            return Text("".join(f"{text}\n\n" for text in before), texts[-1])
        roles = ("user", "assistant") * len(pairs)
        turns = zip(roles, texts, strict=True)
        return _chat([{"role": role, "content": text} for role, text in turns], fields)


def _missing(record: Mapping[str, Any], wanted: str) -> ValueError:
    return ValueError(
        f"a record has no {wanted}, only {', '.join(map(str, record)):.200}; "
        "name the one to learn from with `field`"
    )


def _chat(given: Sequence[Any], fields: Mapping[str, Any], learned_from: int = 0) -> Chat:
    messages = list(map(_message, given))
    # OpenAI's format marks a turn that is not to be learned with a weight of 0.
    is_learned = [
        place >= learned_from and it["role"] == "assistant" and it.pop("weight", 1) != 0
        for place, it in enumerate(messages)
    ]
    system = _words(fields.get("system") or fields.get("system_prompt"))
    if system.strip() and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
        is_learned.insert(0, False)
    options = dict(_structure(fields, "chat_template_kwargs", dict) or {})
    if tools := _structure(fields, "tools", list):
        options["tools"] = [_from_json(it, "tools") if isinstance(it, str) else it for it in tools]
    # No model is asked to speak before anything has been said, so a first message is left out.
    return Chat(messages, [place for place, it in enumerate(is_learned) if it and place], options)


def _message(given: Any) -> Message:
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if isinstance(role := message.get("role"), str) and (role := role.strip().lower()):
        message["role"] = _ROLES.get(role, role)
    if role == "function_call" and isinstance(message.get("content"), str):
        calls = _from_json(message.pop("content"), "function_call")
        message["tool_calls"] = [
            {"type": "function", "function": it}
            for it in (calls if isinstance(calls, list) else [calls])
        ]
    elif call := _structure(message, "function_call", dict):
        message["tool_calls"] = [{"type": "function", "function": call}]
    if calls := _structure(message, "tool_calls", list):
        if not all(isinstance(it, dict) and isinstance(function_of(it), dict) for it in calls):
            raise ValueError(f"a record has {calls!r:.80} as tool calls; give an object for each")
        message["tool_calls"] = calls
    else:  # templates take the mere presence of the field for a call
        message.pop("tool_calls", None)
    if not (role and isinstance(role, str) and message.keys() & {"content", "tool_calls"}):
        raise ValueError(
            f'a record has {given!r:.80} as a message; give each a "role" and "content"'
        )
    if "content" in message:
        message["content"] = _content(message["content"], message["role"])
    return message


def function_of(call: Mapping[str, Any]) -> Any:
    """The part of a tool call that has its name and its arguments."""
    return call.get("function", call)


def _content(value: Any, role: str) -> str:
    is_parts = isinstance(value, list) and all(
        isinstance(it, dict) and "type" in it for it in value
    )
    if is_parts and all(it["type"] == "text" for it in value):
        return "".join(_words(it.get("text")) for it in value)
    if role == "tool" and isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=np.ndarray.tolist)
    if is_parts:
        kind = next(it["type"] for it in value if it["type"] != "text")
        raise ValueError(
            f"a record has a message with {kind!r:.40} in it; only text can be learned"
        )
    return _words(value)


def _token_ids(value: Any, fields: Mapping[str, Any]) -> TokenIds:
    ids = _whole_numbers(value, "token ids")
    learned = np.ones(len(ids), bool)
    extras = {
        it: _whole_numbers(fields[it], it) for it in (*_MASKS, "labels") if _is_row(fields, it)
    }
    for name, values in extras.items():
        if len(values) != len(ids):
            raise ValueError(f"a record has {len(ids)} tokens, but {len(values)} values in {name}")
        if name == "labels" and ((values != ids) & (values != -100)).any():
            raise ValueError("a record's labels must be its own token ids, unshifted, or -100")
        learned &= values != (-100 if name == "labels" else 0)
    kept = extras.get("attention_mask", np.ones(len(ids))) != 0  # padding may be on either side
    return TokenIds(ids[kept].tolist(), learned[kept].tolist())


def _is_row(fields: Mapping[str, Any], name: str) -> bool:
    return isinstance(fields.get(name), list | np.ndarray)


def _whole_numbers(value: Any, name: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        is_right = value.ndim == 1 and value.dtype.kind in "iub"
    else:
        is_right = all(isinstance(it, int) and abs(it) < 2**63 for it in value)
    if not is_right:
        raise ValueError(f"a record has {value!r:.80} as {name}; give one row of whole numbers")
    return np.asarray(value, np.int64)


def _structure(fields: Mapping[str, Any], name: str, kind: type) -> Any:
    """Tables keep it as JSON text, where its parts differ from row to row."""
    value = fields.get(name)
    if isinstance(value, str):
        value = _from_json(value, name) if value.strip() else None
    if value is not None and not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object"
        raise ValueError(f"a record has {value!r:.80} as {name}; give {wanted}")
    return value


def _from_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ValueError(f"a record's {name} is not valid JSON ({cause}); correct it") from cause


def _words(value: Any) -> str:
    """A part of a text. An answer may well be a whole number."""
    return "" if value is None else str(value) if type(value) is int else _text(value)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode("utf-8-sig")
        except UnicodeDecodeError as cause:
            raise ValueError(f"a record is not UTF-8 ({cause}); convert it") from cause
    if not isinstance(value, str):
        raise ValueError(
            f"a record has {value!r:.80} where text belongs; quote it, or choose with `field`"
        )
    return value
