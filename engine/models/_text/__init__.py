"""Text to token ids and back: tokenizers, chat templates and prompts."""

from ._prompts import encode_prompt, encode_turns, require_options, stop_tokens_of

__all__ = ["encode_prompt", "encode_turns", "require_options", "stop_tokens_of"]
