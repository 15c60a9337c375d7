"""A run's output folder: the result, and the state from which the run resumes."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ....cache._settings import ConfigLike
from ....fs._access import open_store
from ....tensor_io.checkpoints._opening import open_checkpoint
from ....tensor_io.checkpoints._saving import Destination, save_checkpoint
from .._budget._streamed import StreamedParameters
from .._files import _adapters
from .._files._folder import MODEL_FILES
from .._model import Model
from .._settings import Settings
from ._recipe import Recipe, option
from ._trainer import Trainer

STATE_FILE = "training_state.safetensors"
STATE_VERSION = 1
_STATE_KEY = "millpond_training"
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp")
_FULL_WEIGHTS_FILE = "model.safetensors"
_RESULT_FILES = (
    *MODEL_FILES,
    _FULL_WEIGHTS_FILE,
    f"{_FULL_WEIGHTS_FILE}.index.json",
    _adapters.CONFIG_FILE,
    _adapters.WEIGHTS_FILE,
)


class RunPosition(NamedTuple):
    """Where a run stood when it was saved."""

    step: int = 0
    loss: float | None = None  # the latest
    loader: Mapping[str, Any] | None = None


class Output:
    """Saves a run's state and result in its folder, and resumes the run from there."""

    def __init__(
        self, url: str | os.PathLike[str], model: Model, recipe: Recipe, *, config: ConfigLike
    ) -> None:
        if not os.fspath(url).strip():
            raise ValueError("--output is empty; name a folder")
        self._url, self._config, self._model, self._recipe = os.fspath(url), config, model, recipe
        # A state that is out of date would silently repeat steps.
        self._store, self._path = open_store(url, config=config, max_staleness=0)
        self.url = self._store.describe(self._path)
        self._destination = Destination(self._store, self._path)
        if not self._destination.is_folder or self._store.fs.isfile(self._path):
            raise ValueError(f"--output is {self.url}, which names a file; name a folder")
        self._base_digest = ""

    def start(self, trainer: Trainer) -> RunPosition:
        """Restores the trainer if a run was saved here, and otherwise claims the folder."""
        paths = {name: self._store.join(self._path, name) for name in (STATE_FILE, *_RESULT_FILES)}
        opened = self._store.open_together(paths.values())
        present = [name for name, path in paths.items() if path in opened]
        if present and STATE_FILE not in present:
            raise FileExistsError(
                f"{self.url} already holds {present[0]} and no run to resume; "
                "choose another --output"
            )
        self._base_digest = _digest(self._model)
        if present:
            self._remove_drafts()
        if present and (place := self._restore(trainer)).step:
            return place
        self._save_state({}, RunPosition())  # also shows now that the folder can be written to
        return RunPosition()

    def save(self, trainer: Trainer, place: RunPosition) -> None:
        """The state goes first: a run killed in between makes the result again from it."""
        self._save_state(trainer.state(), place)
        self.save_result(trainer)

    def save_result(self, trainer: Trainer) -> None:
        files = self._model_files() if self._recipe.full else self._adapter_files(trainer)
        for name, data in files.items():
            self._destination.put(name, [data])
        name = _FULL_WEIGHTS_FILE if self._recipe.full else _adapters.WEIGHTS_FILE
        arrays = {key: value.numpy() for key, value in trainer.trained.items()}
        self._save_tensors(name, arrays, {"format": "pt", "millpond_step": trainer.steps_taken})

    def _remove_drafts(self) -> None:
        """A run that is killed while it saves leaves one, as large as the file it was to become."""
        with suppress(OSError, NotImplementedError):
            for path in self._store.fs.ls(self._path, detail=False):
                draft = _DRAFT.fullmatch(self._store.split(path)[1])
                if draft and draft[1] in (STATE_FILE, *_RESULT_FILES):
                    self._store.fs.rm_file(path)

    def _restore(self, trainer: Trainer) -> RunPosition:
        source = f"{self.url}/{STATE_FILE}"
        with open_checkpoint(
            self._file_url(STATE_FILE), config=self._config, max_staleness=0
        ) as state:
            record = Settings.parse(state.metadata.get(_STATE_KEY, "{}").encode(), source)
            if record.count("version") > STATE_VERSION:
                raise ValueError(f"{source} was written by a newer millpond; upgrade to resume it")
            if not (step := record.count("step", least=0)):
                return RunPosition()
            self._require_same_run(record)
            try:
                trainer.restore(state, step)
            except (KeyError, ValueError) as cause:
                raise ValueError(
                    f"{source} is damaged ({cause}); choose another --output"
                ) from cause
        return RunPosition(step, record.get("loss"), record.table("loader").values)

    def _require_same_run(self, record: Settings) -> None:
        if record.get("model") != self._base_digest:
            raise ValueError(
                f"the run in {self.url} began from other weights than {self._model._folder.url} "
                "has; resume it with those, or choose another --output"
            )
        saved = record.table("recipe")
        for name, value in json.loads(json.dumps(dataclasses.asdict(self._recipe))).items():
            if saved.get(name) != value:
                raise ValueError(
                    f"the run in {self.url} began with {option(name)} {saved.get(name)}, not "
                    f"{value}; resume it with the same options, or choose another --output"
                )

    def _save_state(self, arrays: Mapping[str, np.ndarray], place: RunPosition) -> None:
        record = {
            "version": STATE_VERSION,
            "model": self._base_digest,
            "recipe": dataclasses.asdict(self._recipe),
            **place._asdict(),
        }
        self._save_tensors(STATE_FILE, arrays, {_STATE_KEY: record})

    def _save_tensors(
        self, name: str, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]
    ) -> None:
        save_checkpoint(self._file_url(name), arrays, metadata=metadata, config=self._config)

    def _file_url(self, name: str) -> str:
        return self._store.join(self._url, name)

    def _model_files(self) -> dict[str, bytes]:
        folder = self._model._folder
        files = {name: data for name in MODEL_FILES if (data := folder.read(name)) is not None}
        config = dict(folder.settings("config.json").values)
        config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
        return files | {"config.json": _json(config)}

    def _adapter_files(self, trainer: Trainer) -> dict[str, bytes]:
        everything = sorted({name.rpartition(".")[2] for name in trainer.targets})
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": _adapters.base_model_name(self._model._folder.url),
            "r": self._recipe.rank,
            "lora_alpha": self._recipe.alpha,
            "lora_dropout": 0.0,
            "target_modules": list(self._recipe.targets) or everything,
            "fan_in_fan_out": not self._model._architecture.transposed,
            "bias": "none",
            "inference_mode": True,
        }
        return {_adapters.CONFIG_FILE: _json(config)}


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _digest(model: Model) -> str:
    """Of the weights themselves, so that a run can resume from a copy at another URL."""
    digest = xxhash.xxh3_128()
    if isinstance(parameters := model._parameters, StreamedParameters):
        arrays = parameters.streaming.stored_arrays()
    else:
        arrays = (weight.numpy() for weight in parameters.tensors.values())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        del array  # or it would still be held while the next is read
    return digest.hexdigest()
