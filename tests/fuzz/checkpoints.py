"""Fuzzes one checkpoint parser. Needs `pip install atheris`; other flags go to libFuzzer.

python -m tests.fuzz.checkpoints gguf -max_total_time=60

Any exception but FormatError is a finding, as is a run of 5 s or an allocation of 256 MB.
"""

import importlib
import pkgutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["millpond"]):
    from millpond.tensor_io import FormatError
    from millpond.tensor_io.checkpoints import _formats
    from tests.tensor_io.checkpoints.damage import TARGETS, make_seeds

    for module in pkgutil.walk_packages(_formats.__path__, f"{_formats.__name__}."):
        importlib.import_module(module.name)

# Inputs that reach new code are kept here, so each run goes on from the last.
CORPUS = Path(tempfile.gettempdir(), "millpond-fuzz-checkpoints")


def write_seeds():
    with tempfile.TemporaryDirectory() as scratch:
        for name, seeds in make_seeds(Path(scratch)).items():
            (CORPUS / name).mkdir(parents=True, exist_ok=True)
            for number, seed in enumerate(seeds):
                (CORPUS / name / f"seed-{number}").write_bytes(seed)


def fuzz(name, flags):
    def run(data):
        with suppress(FormatError):
            TARGETS[name](data)

    if not (CORPUS / name).exists():  # in another process, to keep torch out of this one
        subprocess.run([sys.executable, "-m", __spec__.name, "--seed"], check=True)
    limits = ["-timeout=5", "-malloc_limit_mb=256", f"-artifact_prefix={CORPUS}/{name}-"]
    atheris.Setup([sys.argv[0], str(CORPUS / name), *limits, *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1:] == ["--seed"]:
        write_seeds()
    elif sys.argv[1:] and sys.argv[1] in TARGETS:
        fuzz(sys.argv[1], sys.argv[2:])
    else:
        sys.exit(f"name one target: {', '.join(TARGETS)}")
