"""Fuzzes one dataset parser. Needs `pip install atheris`; other flags go to libFuzzer.

python -m tests.fuzz.datasets csv -max_total_time=60

Any exception but a ValueError that names the input is a finding, as is a run of 10 s or 2 GB.
"""

import importlib
import logging
import pkgutil
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["millpond.tensor_io"]):
    from millpond.tensor_io import datasets

    for module in pkgutil.walk_packages(datasets.__path__, f"{datasets.__name__}."):
        importlib.import_module(module.name)

from tests.support.dataset_damage import TARGETS, Target

# Inputs that reach new code are kept here, so each run goes on from the last.
CORPUS = Path(tempfile.gettempdir(), "millpond-fuzz-datasets")


def fuzz(name, flags):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        target = Target(name, Path(scratch))
        (CORPUS / name).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds):
            (CORPUS / name / f"seed-{number}").write_bytes(seed)
        limits = ["-timeout=10", "-rss_limit_mb=2000", f"-artifact_prefix={CORPUS}/{name}-"]
        atheris.Setup([sys.argv[0], str(CORPUS / name), *limits, *flags], target.run)
        atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in TARGETS:
        fuzz(sys.argv[1], sys.argv[2:])
    else:
        sys.exit(f"name one target: {', '.join(TARGETS)}")
