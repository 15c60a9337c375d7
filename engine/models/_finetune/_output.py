"""A run's output folder: the result, the log, and the state from which the run resumes."""

import dataclasses
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ....tensor_io.checkpoints._opening import open_checkpoint
from .._budget._streamed import StreamedParameters
from .._files import _adapters
from .._model import Model
from .._settings import Settings
from ._folders import RESULT_FILES, OutputFolder, Places, model_files, to_json
from ._recipe import Recipe
from ._trainer import Trainer

STATE_FILE = "training_state.safetensors"
LOG_FILE = "training_log.jsonl"
STATE_VERSION = 2
_STATE_KEY = "millpond_training"


class RunPosition(NamedTuple):
    """Where a run stood when it was saved."""

    step: int = 0
    loss: float | None = None  # the latest
    loader: Mapping[str, Any] | None = None


class Output:
    """Saves a run's state and result in its folder, and resumes the run from there."""

    def __init__(
        self, url: str | os.PathLike[str], model: Model, recipe: Recipe, places: Places
    ) -> None:
        self._folder, self._model, self._recipe = OutputFolder(url, places), model, recipe
        self.url = self._folder.url
        present = self._folder.present([STATE_FILE, *RESULT_FILES])
        if present and STATE_FILE not in present:
            raise FileExistsError(
                f"{self.url} already holds {present[0]} and no run to resume; "
                "choose another `output`"
            )
        self._is_claimed = bool(present)
        self._saved = self._read_record() if present else None
        # The first release took a record's "text" before any layout that it did not know.
        self.prefers_text = bool(
            self._saved and self._saved.switch("prefers_text", self._saved.count("version") == 1)
        )
        self._base_digest = ""
        self._log: list[bytes] = []
        self._has_small_files = False

    def start(self, trainer: Trainer) -> RunPosition:
        """Restores the trainer if a run was saved here, and otherwise claims the folder."""
        self._base_digest = _digest(self._model)
        if self._is_claimed:
            self._folder.clear_litter([STATE_FILE, LOG_FILE, *RESULT_FILES])
        if (record := self._saved) is None:
            self._save_state({}, RunPosition())  # also shows now that the folder can be written to
            return RunPosition()
        self._require_same_run(record)
        step = record.count("step")
        with self._open_state() as state:
            try:
                trainer.restore(state, step)
            except (KeyError, ValueError) as cause:
                raise ValueError(
                    f"{record.source} is damaged ({cause}); choose another `output`"
                ) from cause
        lines = (self._folder.read(LOG_FILE) or b"").splitlines()
        self._log = [line + b"\n" for line in lines if 0 <= _step_of(line) <= step]
        return RunPosition(step, record.get("loss"), record.table("loader").values)

    def log(self, entry: Mapping[str, Any]) -> None:
        """It is stored with the next save."""
        self._log.append(json.dumps(entry).encode() + b"\n")

    def save(self, trainer: Trainer, place: RunPosition) -> None:
        """A killed run cuts its log back to its state, and makes the result again from that."""
        self._folder.put(LOG_FILE, b"".join(self._log))
        self._save_state(trainer.state(), place)
        self.save_result(trainer)

    def save_result(self, trainer: Trainer) -> None:
        is_full = self._recipe.full
        if not self._has_small_files:
            files = model_files(self._model, "float32") if is_full else self._adapter_files(trainer)
            for name, data in files.items():
                self._folder.put(name, data)
            self._has_small_files = True
        arrays = {key: value.numpy() for key, value in trainer.trained.items()}
        metadata = {"format": "pt", "millpond_step": trainer.steps_taken}
        if not is_full:
            self._folder.save(_adapters.WEIGHTS_FILE, arrays, metadata)
        elif self._is_multimodal:  # its config also calls for the tensors that were not trained
            changes = {name: lambda _, array=array: array for name, array in arrays.items()}
            self._folder.save_changed(self._model, changes, np.dtype(np.float32), metadata)
        else:
            self._folder.save("model.safetensors", arrays, metadata)

    @property
    def _is_multimodal(self) -> bool:
        return self._model._folder.settings("config.json").get("text_config") is not None

    def _open_state(self) -> Any:
        url = self._folder.file_url(STATE_FILE)
        # A state that is out of date would silently repeat steps.
        return open_checkpoint(url, **self._folder.options, max_staleness=0)

    def _read_record(self) -> Settings | None:
        """None if the run that claimed the folder took no step."""
        source = f"{self.url}/{STATE_FILE}"
        with self._open_state() as state:
            record = Settings.parse(state.metadata.get(_STATE_KEY, "{}").encode(), source)
        if record.count("version") > STATE_VERSION:
            raise ValueError(f"{source} was written by a newer millpond; upgrade to resume it")
        return record if record.count("step", least=0) else None

    def _require_same_run(self, record: Settings) -> None:
        if record.get("model") != self._base_digest:
            raise ValueError(
                f"the run in {self.url} began from other weights than {self._model._folder.url} "
                "has; resume it with those, or choose another `output`"
            )
        saved = _fields(Recipe()) | dict(record.table("recipe").values)
        for name, value in _fields(self._recipe).items():
            if saved[name] != value:
                before = f"`{name}` {saved[name]}, not {value}"
                raise ValueError(
                    f"the run in {self.url} began with "
                    f"{'another `adapter`' if name == 'adapter' else before}; "
                    "resume it with the same options, or choose another `output`"
                )

    def _save_state(self, arrays: Mapping[str, np.ndarray], place: RunPosition) -> None:
        record = {
            "version": STATE_VERSION,
            "model": self._base_digest,
            "recipe": _fields(self._recipe),
            "prefers_text": self.prefers_text,
            **place._asdict(),
        }
        self._folder.save(STATE_FILE, arrays, {_STATE_KEY: record})

    def _adapter_files(self, trainer: Trainer) -> dict[str, bytes]:
        architecture = self._model._architecture
        targets = self._recipe.targets or {name.rpartition(".")[2] for name in trainer.targets}
        # PEFT would also match the experts, or the other parts, whose modules have such names.
        if self._is_multimodal or any(map(architecture.mixture, range(architecture.layers))):
            targets = trainer.targets
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": _adapters.base_model_name(self._model._folder.url),
            "r": self._recipe.rank,
            "lora_alpha": self._recipe.alpha,
            "lora_dropout": 0.0,
            "target_modules": sorted(targets),
            "fan_in_fan_out": not architecture.transposed,
            "bias": "none",
            "inference_mode": True,
        }
        return {_adapters.CONFIG_FILE: to_json(config)}


def _fields(recipe: Recipe) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(recipe)))


def _step_of(line: bytes) -> int:
    """-1 for a line that is not the log's own."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
        return int(json.loads(line)["step"])
    return -1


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
