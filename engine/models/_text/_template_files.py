"""Where a model keeps its chat templates."""

import re
from typing import NamedTuple

from .._files._folder import ModelFolder
from .._settings import Settings

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_GGUF_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


class TemplateText(NamedTuple):
    text: str
    source: str

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.text))


def find_template(folder: ModelFolder, settings: Settings, name: str) -> TemplateText | None:
    """The "default" one, or the "tool_use" one that some models have for chats with tools."""
    if folder.is_gguf:
        return _text(settings, _GGUF_KEYS[name], settings.get(_GGUF_KEYS[name]))
    if folder.read(_FILES["default"]) is not None:
        return _from_file(folder, _FILES[name])
    if not settings.get("chat_template"):
        settings = folder.settings("chat_template.json")  # a multimodal model's
    value = settings.get("chat_template")
    if isinstance(value, list):
        value = {str(it.get("name")): it.get("template") for it in value if isinstance(it, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return _text(settings, "chat_template", named.get(name))


def _from_file(folder: ModelFolder, file: str) -> TemplateText | None:
    if (data := folder.read(file)) is None:
        return None
    source = folder.describe(file)
    try:
        return TemplateText(data.decode("utf-8-sig"), source)
    except UnicodeDecodeError as cause:
        raise ValueError(f"{source} is not UTF-8 ({cause}); save it as UTF-8") from cause


def _text(settings: Settings, key: str, value: object) -> TemplateText | None:
    if not value:
        return None
    if not isinstance(value, str):
        raise settings.invalid(key, "text")
    return TemplateText(value, settings.source)
