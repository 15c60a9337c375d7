"""Checkpoints from libraries that the tests do not install, with what each library read back."""

import json
import zipfile
from pathlib import Path

import ml_dtypes  # noqa: F401  (registers the dtype names)
import numpy as np

SAMPLES = Path(__file__).parents[1] / "tensor_io" / "checkpoints" / "samples"


def files_of(library, sample):
    with zipfile.ZipFile(SAMPLES / f"{library}.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith(f"{sample}/")]
        return {name.removeprefix(f"{sample}/"): archive.read(name) for name in names}


def unpack(library, sample, folder):
    for name, data in files_of(library, sample).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def expected_of(library, sample):
    with zipfile.ZipFile(SAMPLES / f"{library}.zip") as archive:
        tensors = json.loads(archive.read("expected.json"))[sample]
    return {
        name: np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)
        for name, (dtype, shape, data) in tensors.items()
    }
