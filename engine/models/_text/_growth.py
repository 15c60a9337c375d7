"""How much a tokenizer's steps could multiply a text.

Each step works on the result of the last, so a few lines of tokenizer.json can ask for any amount
of memory, and the library ends the process when it gets none.
"""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

MAX_GROWTH = 4096
_LISTS = ("normalizers", "pretokenizers", "processors", "decoders")


class GrowthError(ValueError):
    pass


def require_bounded_growth(tokenizer: Any) -> None:
    encoding = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor)
    if max(math.prod(map(_of_part, encoding)), _of_part(tokenizer.decoder)) > MAX_GROWTH:
        raise GrowthError(f"its steps could make a text more than {MAX_GROWTH} times as long")


def _of_part(part: Any) -> float:
    return 1.0 if part is None else _of_step(json.loads(part.__getstate__()))


def _of_step(step: Mapping[str, Any]) -> float:
    match step:
        case {"type": "Sequence"}:
            return math.prod(_of_step(it) for name in _LISTS for it in step.get(name, ()))
        case {"type": "Replace", "pattern": {"String": str(old)}, "content": new} if old:
            return max(len(new.encode()) / len(old.encode()), 1)
        case {"type": "Replace", "content": added} | {"type": "Prepend", "prepend": added}:
            return len(added.encode()) + 1.0
        case {"type": "Precompiled", "precompiled_charsmap": table}:
            return float(_longest_replacement(base64.b64decode(table)))
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
            return len(pieces) * max([1.0, *(len(it["ids"]) for it in tokens.values())])
        case {"type": "ByteLevel" | "Metaspace" | "BertNormalizer" | "WordPiece"}:
            return 2.0
        case {"type": "NFKC" | "NFKD"}:
            return 4.0  # one ligature becomes 18 characters, but no text grows so each time
    return 1.0


def _longest_replacement(table: bytes) -> int:
    """SentencePiece's table is a trie's length, the trie, then texts that each end in a zero."""
    texts = table[4 + int.from_bytes(table[:4], "little") :]
    return max(1, *map(len, texts.split(b"\0")))
