"""What files' names say: which shard of a set one is, and which variant of the weights."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

SAVED_SHARD = re.compile(r"(.*)-[0-9a-f]{12}-\d{5,}\.safetensors")  # means nothing without an index

_NUMBERED = re.compile(r"(.*\D|)(\d{1,9})([-_.]?of[-_.]?)(\d{1,9})([-_.].*)", re.IGNORECASE)
_NOT_SHARDS = re.compile(r"(?:\b|_)(epoch|fold|step|iter|trial|run|seed)[-_.=]?$", re.IGNORECASE)
_STEMS = {
    ".safetensors": ("diffusion_pytorch_model", "model"),
    ".bin": ("diffusion_pytorch_model", "pytorch_model"),
}


class NumberedShard(NamedTuple):
    """A name such as model-00001-of-00003.fp16.safetensors or part_0_of_4.pt, in its pieces."""

    stem: str
    digits: str
    of: str
    total_digits: str
    suffix: str

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (found := _NUMBERED.fullmatch(name)):
            return None
        is_padded = len(found[2]) >= 5 and found[3] == "-of-"
        return cls(*found.groups()) if is_padded or not _NOT_SHARDS.search(found[1]) else None

    @property
    def number(self) -> int:
        return int(self.digits)

    @property
    def total(self) -> int:
        return int(self.total_digits)

    def sibling(self, number: int) -> str:
        return "".join(self._replace(digits=f"{number:0{len(self.digits)}}"))


def weights_names(variant: str | None) -> list[list[str]]:
    """What diffusers and transformers call a model's weights: for safetensors, then for pickles."""
    mark = f".{variant}" if variant else ""
    layouts = ("{0}{2}{1}", "{0}{1}.index{2}.json", "{0}{1}{2}.index.json")  # the last is older
    return [
        list(dict.fromkeys(it.format(stem, suffix, mark) for stem in stems for it in layouts))
        for suffix, stems in _STEMS.items()
    ]


def has_variant(name: str, variant: str) -> bool:
    return re.search(rf"\.{re.escape(variant)}[-.]", name) is not None


def part_classes(index: Mapping[str, Any]) -> dict[str, str]:
    """The parts in a pipeline's index. One that the pipeline does without is `[null, null]`."""
    return {
        name: value[1]
        for name, value in index.items()
        if isinstance(value, list) and len(value) == 2 and all(type(it) is str for it in value)
    }
