"""Fuzzes one target. Needs `pip install atheris`; other flags go to libFuzzer.

python -m tests.fuzz.documents graph -max_total_time=60

Any exception but the target's refusals is a finding, as is a run of 20 s or 1 GB of memory.
"""

import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["millpond"]):
    from tests.fuzz.documents.damage import damaged
    from tests.fuzz.documents.targets import TARGETS

# Inputs that reach new code are kept here, so each run goes on from the last.
CORPUS = Path(tempfile.gettempdir(), "millpond-fuzz-documents")


def fuzz(name, flags):
    target, folder = TARGETS[name], CORPUS / name

    def run(data):
        with suppress(*target.refusals):
            target.use(data)

    def mutate(data, max_size, seed):
        return damaged(data, random.Random(seed), lambda it: atheris.Mutate(it, max_size))[
            :max_size
        ]

    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (folder / f"seed-{number}").write_bytes(seed)
    limits = ["-timeout=20", "-rss_limit_mb=1000", "-max_len=65536", f"-artifact_prefix={folder}-"]
    atheris.Setup([sys.argv[0], str(folder), *limits, *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


if sys.argv[1:] and sys.argv[1] in TARGETS:
    fuzz(sys.argv[1], sys.argv[2:])
else:
    sys.exit(f"name one target: {', '.join(TARGETS)}")
