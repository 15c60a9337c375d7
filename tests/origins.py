"""A new store for each test, forked from one process: starting Python each time adds minutes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.origin import PROFILES, Origin
from tests.support.store import LoopbackStore


@contextmanager
def forking_origins():
    """Gives a `serve(root)` like the one in store.py, for one store at a time."""
    command = [sys.executable, "-S", "-m", "tests.origins"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as forker:

        def ask(line):
            print(line, file=forker.stdin, flush=True)
            return forker.stdout.readline().strip()

        @contextmanager
        def serve(root):
            (bucket := Path(root, "bucket")).mkdir()
            try:
                yield LoopbackStore(ask(root), bucket)
            finally:
                ask("stop")

        try:
            yield serve
        finally:
            forker.kill()  # a test's forked child may be holding its input open


def _serve_each_root():
    for root in sys.stdin:
        with Origin(Path(root.removesuffix("\n")), PROFILES["raw"], 0) as origin:
            if not (child := os.fork()):
                origin.serve_forever()
        try:
            print(f"http://127.0.0.1:{origin.server_address[1]}", flush=True)
            sys.stdin.readline()
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        print("stopped", flush=True)


if __name__ == "__main__":
    _serve_each_root()
