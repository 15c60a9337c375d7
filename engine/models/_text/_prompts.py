"""How text that a person typed begins and ends, for a given model."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._model import Model


def encode_prompt(model: "Model", prompt: str, *, system: str | None, raw: bool) -> list[int]:
    """A user's turn if the model has a chat template, and otherwise text to be continued."""
    tokenizer = model.tokenizer
    if tokenizer.has_chat_template and not raw:
        turns = [("user", prompt)] if system is None else [("system", system), ("user", prompt)]
        return tokenizer.encode_chat([{"role": role, "content": text} for role, text in turns])
    if system is not None:
        cause = "--raw turns it off" if raw else "this model has none"
        raise ValueError(f"--system needs a chat template, and {cause}; put the text in --prompt")
    return tokenizer.encode(prompt)


def stop_tokens_of(model: "Model") -> set[int]:
    """Some chat models name the token that ends a reply only in their tokenizer's files."""
    return {
        token for token in (*model.stop_tokens, model.tokenizer.eos_token_id) if token is not None
    }
