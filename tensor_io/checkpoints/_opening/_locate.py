"""Finds the file that a checkpoint starts from, given a file, a prefix or a folder."""

from collections.abc import Iterable, Sequence

from ....cache._records import OfflineError
from ....fs._access import Store
from ....fs._objects import Blob
from .._formats import (
    CHECKPOINT_SUFFIXES,
    FORMATS,
    SAVED_SHARD,
    NumberedShard,
    UnknownFormatError,
    has_variant,
    sniff,
    weights_names,
)
from .._layout import ByteRange, MissingFileError, first_few

_MODEL_NAMES = [name for each in FORMATS for name in each.model_names]
_OTHER_NAMES = [name for each in FORMATS for name in each.other_names]
_FOLDER_NAMES = [name for each in FORMATS for name in each.folder_names]
_LAST_NAMES = [*_FOLDER_NAMES, *(name for each in FORMATS for name in each.last_names)]
_VARIANT_MARKERS = ["model_index.json"]
_SUFFIX_RANKS = {suffix: rank for each in FORMATS for suffix, rank in each.suffixes.items()}
_TRAINER_FILES = ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth")


class SeveralCheckpointsError(ValueError):
    """A folder was named, and it is not clear which of its checkpoints is meant."""


class Locator:
    """Asks for companion files in the same rounds of requests as for the checkpoint."""

    def __init__(self, store: Store, companions: Sequence[str], variant: str | None = None) -> None:
        self._store, self._companions, self._variant = store, companions, variant
        self._refusal: OSError | UnknownFormatError | None = None
        self._unknown: OfflineError | None = None
        self.opened: dict[str, Blob] = {}  # by the last round, at versions that belong together
        self._folder = ""  # where the companions are

    def find(self, path: str, expected: str | None = None) -> str:
        """`expected` is a name in the folder that comes before all others."""
        store = self._store
        if expected and (found := self._first([store.join(path, expected)], folder=path)):
            return found
        if self._variant:
            names = [name for group in weights_names(self._variant) for name in group]
            found = self._first([store.join(path, name) for name in names], folder=path)
            return found or self._find_listed(path, _VARIANT_MARKERS)
        parent, name = (path, "") if store.is_top(path) else store.split(path)
        # Those who want companions nearly always name a folder, and so save a round.
        file_first = bool(name) and (
            not self._companions or name.lower().endswith(CHECKPOINT_SUFFIXES)
        )
        if file_first and self._is_checkpoint(path):
            return path
        inside = [store.join(path, file) for file in _MODEL_NAMES]
        if found := self._first(inside, folder=path):
            return found
        if name and not file_first and self._is_checkpoint(path):
            return path
        beside = [store.join(parent, name + suffix) for suffix in (".index.json", ".index")]
        if name and (found := self._first(beside, folder=parent)):
            return found
        if found := self._first([store.join(path, file) for file in _OTHER_NAMES], folder=path):
            return found
        return self._find_listed(path, _LAST_NAMES)

    def _find_listed(self, path: str, last_names: Sequence[str]) -> str:
        store = self._store
        try:
            if self._refusal:
                raise self._refusal
            listed = store.join(path, self._choose_listed(path))
        except (FileNotFoundError, PermissionError, OfflineError, UnknownFormatError):
            if found := self._first([store.join(path, name) for name in last_names], folder=path):
                return found
            raise
        self._folder = path
        if listed in self.open([listed]):
            return listed
        raise MissingFileError(
            f"{store.describe(listed)} is missing; finish the upload or download"
        )

    def open(self, paths: Iterable[str]) -> dict[str, Blob]:
        """Those of the paths, and of the companions, that exist."""
        companions = (self._store.join(self._folder, name) for name in self._companions)
        self.opened = self.existing([*paths, *companions])
        return self.opened

    def existing(self, paths: Sequence[str]) -> dict[str, Blob]:
        try:
            return self._store.open_together(paths)
        except PermissionError as refusal:
            # A bucket that may not be listed answers 403, not 404, for a name that it lacks.
            self._refusal = self._refusal or refusal
            return self._store.open_together(filter(self._is_allowed, paths))

    def found_companions(self) -> dict[str, Blob]:
        paths = {name: self._store.join(self._folder, name) for name in self._companions}
        return {name: self.opened[path] for name, path in paths.items() if path in self.opened}

    def _is_allowed(self, path: str) -> bool:
        try:
            return bool(self._store.open_together([path]))
        except PermissionError:
            return False

    def _first(self, paths: Sequence[str], *, folder: str) -> str | None:
        self._folder = folder
        try:
            opened = self.open(paths)
        except OfflineError as unknown:  # nobody asked for this guess while online
            self._unknown = self._unknown or unknown
            return None
        return next((path for path in paths if path in opened), None)

    def _is_checkpoint(self, path: str) -> bool:
        if not self._first([path], folder=self._store.split(path)[0]):
            return False
        try:
            sniff(ByteRange(self.opened[path]))
        except UnknownFormatError as refusal:
            if self._store.is_local:
                raise
            self._refusal = refusal  # it may be a web server's page for a folder
            return False
        return True

    def _choose_listed(self, folder: str) -> str:
        url = self._store.describe(folder)
        try:
            listing = self._store.fs.ls(folder, detail=False)
        except OfflineError as unknown:
            raise self._unknown or unknown from None
        except (FileNotFoundError, NotADirectoryError):
            listing = []
        names = sorted(self._store.split(path.rstrip("/"))[1] for path in listing)
        if not names:
            raise FileNotFoundError(f"{url} does not exist, or is an empty folder; check the URL")
        markers = _VARIANT_MARKERS if self._variant else _FOLDER_NAMES
        if marker := next((name for name in markers if name in names), None):
            return marker
        if self._variant and not (names := [it for it in names if has_variant(it, self._variant)]):
            raise FileNotFoundError(
                f"{url} is no folder with the variant {self._variant!r}; check both names"
            )
        usable = [
            name
            for name in names
            if not (name.startswith(".") or name in _TRAINER_FILES or SAVED_SHARD.fullmatch(name))
        ]
        for rank in sorted(set(_SUFFIX_RANKS.values())):
            suffixes = tuple(suffix for suffix, its in _SUFFIX_RANKS.items() if its == rank)
            matches = [name for name in usable if name.lower().endswith(suffixes)]
            if len(sets := _first_of_each_set(matches)) == 1:
                return sets[0]
            if usual := next((name for name in _LAST_NAMES if name in sets), None):
                return usual
            if sets:
                raise SeveralCheckpointsError(
                    f"{url} holds several checkpoints ({first_few(sets)}); name one of them"
                )
        raise FileNotFoundError(
            f"{url} holds no checkpoint, only {first_few(names)}; "
            "name a checkpoint file or its folder"
        )


def _first_of_each_set(names: Iterable[str]) -> list[str]:
    """Shards are numbered from 0 or from 1, and the first of a set stands for all of it."""
    firsts, sets = [], {}
    for name in names:
        if shard := NumberedShard.parse(name):
            sets.setdefault(shard._replace(digits=""), []).append(shard)
        else:
            firsts.append(name)
    for shards in sets.values():
        lowest = min(shards, key=lambda shard: shard.number)
        firsts.append(lowest.sibling(min(1, lowest.number)))
    return sorted(firsts)
