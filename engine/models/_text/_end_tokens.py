"""The tokens of a GGUF file that end a generation."""

from .._settings import Settings

_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one end token where a model often has several, so these are known by their text.
_MARKS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
        *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<eos>"),
        *("<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>"),
        *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    }
)
_CONTROL = 3


def end_tokens(keys: Settings) -> list[int]:
    """Those that the keys name come first."""
    ids = [it for role in _ROLES for it in keys.token_ids(f"tokenizer.ggml.{role}_token_id")]
    tokens = keys.sequence("tokenizer.ggml.tokens", str, [])
    marks = {text: tokens.index(text) for text in _MARKS.intersection(tokens)}
    if {"<|return|>", "<|call|>"} <= marks.keys() or {"<|calls|>", "<|flush|>"} <= marks.keys():
        marks.pop("<|end|>", None)  # there it only ends one channel of a reply
    if (index := marks.get("</s>")) is not None:  # Qwen and Gemma have it as a tag of HTML
        kinds = keys.sequence("tokenizer.ggml.token_type", int, [])
        if kinds[index : index + 1] not in ([], [_CONTROL]):
            del marks["</s>"]
    return list(dict.fromkeys([*ids, *sorted(marks.values())]))
