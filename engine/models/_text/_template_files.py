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


def find_templates(folder: ModelFolder, settings: Settings) -> dict[str, TemplateText]:
    """The "default" one, and "tool_use" if chats with tools have their own."""
    if folder.is_gguf:
        found = {name: _text(settings, key, settings.get(key)) for name, key in _GGUF_KEYS.items()}
        return {name: template for name, template in found.items() if template.text}
    return (
        _from_files(folder)
        or _from_settings(settings)
        or _from_settings(folder.settings("chat_template.json"))  # a multimodal model's
    )


def _from_files(folder: ModelFolder) -> dict[str, TemplateText]:
    found = {}
    for name, file in _FILES.items():
        if (data := folder.read(file)) is not None:
            source = folder.describe(file)
            try:
                found[name] = TemplateText(data.decode("utf-8-sig"), source)
            except UnicodeDecodeError as cause:
                raise ValueError(f"{source} is not UTF-8 ({cause}); save it as UTF-8") from cause
    return found


def _from_settings(settings: Settings) -> dict[str, TemplateText]:
    value = settings.get(key := "chat_template")
    if isinstance(value, list):
        value = {str(it.get("name")): it.get("template") for it in value if isinstance(it, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: _text(settings, key, named[name]) for name in _FILES if named.get(name)}


def _text(settings: Settings, key: str, value: object) -> TemplateText:
    if value is not None and not isinstance(value, str):
        raise settings.invalid(key, "text")
    return TemplateText(value or "", settings.source)
