"""What the commands that prompt a model read: prompts, tools and a chat template's options."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

MAX_TEXT_BYTES = 16 * 2**20
STDIN = Path("-")

SystemOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A system message for a chat model.")
]
ToolsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON list of the tools that it may call.")
]
TemplateOption = Annotated[
    list[str] | None,
    typer.Option(
        "--template-option",
        metavar="NAME=VALUE",
        help="For the chat template, such as enable_thinking=false. Repeatable.",
    ),
]
GenerationOption = Annotated[
    list[str] | None,
    typer.Option(
        "--generation-config",
        metavar="NAME=VALUE",
        help="Replaces one of the model's settings, such as repetition_penalty=1. Repeatable.",
    ),
]


def read_text(path: Path) -> str:
    """Of a file, or of stdin for "-". The newline that ends it is not part of the text."""
    name = "stdin" if path == STDIN else path
    if path == STDIN:
        data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    else:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{name} has more than {MAX_TEXT_BYTES >> 20} MiB; give a shorter text")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as cause:
        raise ValueError(f"{name} is not UTF-8 ({cause}); save it as UTF-8") from cause


def template_options(pairs: Sequence[str] | None, tools: Path | None = None) -> dict[str, Any]:
    options = named_values(pairs, "--template-option")
    return options if tools is None else options | {"tools": _read_tools(tools)}


def named_values(pairs: Sequence[str] | None, flag: str) -> dict[str, Any]:
    """A value is JSON where it can be, and otherwise text."""
    options = {}
    for pair in pairs or ():
        name, sign, text = (part.strip() for part in pair.partition("="))
        if not (sign and name.isidentifier()):
            raise ValueError(f"{flag} is {pair!r:.80}; write it as NAME=VALUE")
        try:
            options[name] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except (ValueError, RecursionError):
            options[name] = text
    return options


def _read_tools(path: Path) -> list[dict[str, Any]]:
    text = read_text(path)
    try:
        tools = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ValueError(f"{path} is not valid JSON ({cause}); check --tools") from cause
    if isinstance(tools, dict):
        tools = tools.get("tools", [tools])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"{path} must hold a list, with one JSON schema for each tool")
    return tools
