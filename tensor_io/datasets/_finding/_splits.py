"""Splits, as the Hugging Face Hub tells them: by a README's front matter, or else by names."""

import re
from collections.abc import Sequence
from typing import Any

from fsspec.utils import glob_translate

from ..._validation import DamageError, expect, require
from ._entry import Entry

MAX_CARD_BYTES = 2**20
_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_find_keyword = re.compile(rf"(?<![^-._= 0-9])({'|'.join(_ALIASES)})(?![^-._ 0-9])", re.I).search
_match_numbered = re.compile(r"(?:.*/)?data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*").fullmatch
_match_front_matter = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---", re.DOTALL).match

Splits = dict[str, list[Entry]]


def split_folder(folders: Sequence[str]) -> int | None:
    """Which of a path's folders is named for a split."""
    return next((at for at, folder in enumerate(folders) if _find_keyword(folder)), None)


def _canonical(name: str) -> str:
    return _ALIASES.get(name.lower(), name)


def _named_split(text: str) -> str | None:
    return _canonical(match[1]) if (match := _find_keyword(text)) else None


def splits_by_name(entries: list[Entry], *, by_file_names: bool = True) -> Splits:
    """By the first of three rules that places any file."""
    folders = {each.below.rpartition("/")[0] for each in entries}
    by_folder = {
        path: next(filter(None, map(_named_split, path.split("/"))), None) for path in folders
    }
    rules = (
        lambda entry: (match := _match_numbered(entry.below)) and match[1],
        lambda entry: by_folder[entry.below.rpartition("/")[0]],
        lambda entry: by_file_names and _named_split(entry.name),
    )
    splits: Splits = {}
    for rule in rules:
        for entry in entries:
            if name := rule(entry):
                splits.setdefault(name, []).append(entry)
        if splits:
            break
    return splits


def splits_by_card(entries: list[Entry], *, is_needed: bool) -> Splits:
    """By the `configs` in a folder's README.md. Unless `is_needed`, a bad card is no error."""
    cards = [each for each in entries if each.below == "README.md" and each.origin == "folder"]
    if len(cards) != 1:
        return {}
    try:
        patterns = _patterns_of(_default_config(cards[0]))
    except DamageError as cause:
        if is_needed:
            raise ValueError(
                f"{cards[0].url} does not say where the splits are ({cause}); "
                "open the folder that holds the data"
            ) from cause
        return {}
    return {
        name: [each for each in entries if any(re.match(it, each.below) for it in globs)]
        for name, globs in patterns.items()
    }


def _default_config(card: Entry) -> dict[str, Any]:
    front = _match_front_matter(card.store.open(card.path).read(0, MAX_CARD_BYTES))
    if not front or b"data_files" not in front[1]:
        return {}
    import yaml

    try:
        fields = expect(yaml.safe_load(front[1]), dict, "its front matter")
    except (RecursionError, ValueError, yaml.YAMLError) as cause:
        raise DamageError("its front matter is not YAML") from cause
    configs = [
        expect(it, dict, "a config") for it in expect(fields.get("configs", []), list, "configs")
    ]
    for config in configs:
        if len(configs) == 1 or config.get("default") or config.get("config_name") == "default":
            return config
    if configs:
        names = [name for config in configs[:20] if type(name := config.get("config_name")) is str]
        raise DamageError(f"it has {len(configs)} subsets and no default: {', '.join(names)}")
    return {}


def _patterns_of(config: dict[str, Any]) -> dict[str, list[str]]:
    """Each split's globs, as regular expressions."""
    folder = expect(config.get("data_dir", ""), str, "data_dir").strip("/")
    listed, patterns = config.get("data_files", []), {}
    for item in listed if isinstance(listed, list) else [listed]:
        item = item if isinstance(item, dict) else {"split": "train", "path": item}
        paths = require(item, "path", str | list)
        for path in paths if isinstance(paths, list) else [paths]:
            path = f"{folder}/{expect(path, str, 'a path').removeprefix('./')}".lstrip("/")
            if path.count("*") > 8:
                raise DamageError("a path has more than 8 stars")
            try:
                pattern = re.compile(glob_translate(path)).pattern
            except (ValueError, re.error) as cause:
                raise DamageError(f"{path!r:.60} is not a pattern") from cause
            patterns.setdefault(require(item, "split", str), []).append(pattern)
    return patterns


def choose_split(entries: list[Entry], split: str, *, url: str) -> list[Entry]:
    by_card = splits_by_card(entries, is_needed=True)
    splits = by_card or splits_by_name(entries)
    by_alias = {_canonical(name): files for name, files in splits.items()}
    if chosen := splits.get(split) or by_alias.get(_canonical(split)):
        return chosen
    if not by_card and _canonical(split) not in _ALIASES:  # a name of the dataset's own
        mention = re.compile(rf"(^|[/=]){re.escape(split)}(/|\.|-\d)")
        if chosen := [each for each in entries if mention.search(each.below)]:
            return chosen
    folder = entries[0].url.removesuffix(entries[0].below).rstrip("/").rpartition("/")[2]
    if not splits and _canonical(split) == _ALIASES.get(folder.lower(), "train"):
        return entries
    raise ValueError(
        f"{url} has no files in a split named {split!r}; "
        + (f"its splits are {', '.join(sorted(splits))}" if splits else "leave split out")
    )
