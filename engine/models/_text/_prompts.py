"""How text that a person typed begins and ends, for a given model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._model import Model


def encode_prompt(
    model: "Model", prompt: str, *, system: str | None, raw: bool, options: Mapping[str, Any]
) -> list[int]:
    """A user's turn if the model has a chat template, and otherwise text to be continued."""
    from ._chat_template import TemplateError

    if model.tokenizer.has_chat_template and not raw:
        turns = [("user", prompt)] if system is None else [("system", system), ("user", prompt)]
        try:
            return encode_turns(model, turns, options)
        except TemplateError as cause:
            raise ValueError(f"{cause.reason}; change the prompt, or pass raw=True") from cause
    if system is not None or options:
        name = "system" if not options else "tools" if "tools" in options else "template_options"
        cause = "`raw` turns it off" if raw else "this model has none"
        raise ValueError(f"`{name}` needs a chat template, and {cause}; put the text in the prompt")
    return model.tokenizer.encode(prompt)


def encode_turns(
    model: "Model", turns: Sequence[tuple[str, str]], options: Mapping[str, Any]
) -> list[int]:
    """Pairs of a role and its words, up to where the assistant's reply begins."""
    require_options(model, options)
    messages = [{"role": role, "content": text} for role, text in turns]
    return model.tokenizer.encode_chat(messages, **options)


def require_options(model: "Model", options: Mapping[str, Any]) -> None:
    """Refuses an option that the chat template would pass over, as it does a misspelt one."""
    template = model.tokenizer._template(has_tools="tools" in options)
    for name in options:
        if name in ("messages", "add_generation_prompt", "self"):
            raise ValueError(f"{name} is no option of a chat template; leave it out")
        if not template.mentions(name):
            raise ValueError(
                f"the chat template in {template.source} makes no use of {name}; leave it out"
            )


def stop_tokens_of(model: "Model") -> set[int]:
    """Some chat models name the token that ends a reply only in their tokenizer's files."""
    return {
        token for token in (*model.stop_tokens, model.tokenizer.eos_token_id) if token is not None
    }
