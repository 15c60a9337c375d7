"""How a byte-level tokenizer cuts text into words, by the name that a GGUF file gives the rule.

The patterns are the publishers', and the names are llama.cpp's.
"""

from typing import NamedTuple


class WordRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    takes_known_words: bool = False  # whole, without merging, as tiktoken does
    starts_with_token: bool = False  # unless the file says otherwise


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_KANA_AND_HAN = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_letters(numbers: str, *, letters: str = r"\p{L}", marks: str = _MARKS + r"[\r\n]*") -> str:
    return rf"{_ENDINGS}|{_LEAD}{letters}+|{numbers}|{marks}|{_SPACES}"


def _by_case(numbers: str, *, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{numbers}|{_MARKS}[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = _by_letters(_DIGITS), _by_letters(_DIGIT)
_QWEN35 = _by_letters(_DIGIT, letters=r"[\p{L}\p{M}]", marks=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
TEKKEN = _by_case(_DIGIT)
_GPT4O = _by_case(_DIGITS, ending=f"{_ENDINGS}?")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)

_RULES = {
    "default": WordRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": WordRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo jais trillion granite-docling exaone4": WordRule(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": WordRule(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": WordRule((_LLAMA3,), True, True),
    "glm4 glm5": WordRule((_LLAMA3,), True),
    "dbrx smaug-bpe chatglm-bpe": WordRule((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez": WordRule((_QWEN2,)),
    "stablelm2 hunyuan solar-open grok-2": WordRule((_QWEN2,)),
    "qwen35": WordRule((_QWEN35,)),
    "seed-coder": WordRule((_by_letters(_DIGIT, marks=_MARKS),)),
    "minicpm5": WordRule((_DIGITS, _by_letters(r"\p{N}+")), True),
    "tekken pixtral": WordRule((TEKKEN,), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": WordRule((_GPT4O,)),
    "inkling2": WordRule((_GPT4O,), True),
    "bloom poro-chat gpt3-finnish": WordRule((_BLOOM,)),
    "viking": WordRule((_BLOOM, _DIGIT)),
    "deepseek-coder": WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-llm": WordRule(
        (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", _DEEPSEEK_MARKS, r"\s+$", _ASIAN, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": WordRule((_DIGITS, _KANA_AND_HAN, _DEEPSEEK3)),
}
WORD_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
