"""The proxy beside nginx and a direct read, and the mount beside rclone's.

Needs nginx, curl, rclone and fusermount3.
"""

import argparse
import tempfile
from contextlib import ExitStack

from benchmarks.gateways import mount, proxy
from benchmarks.harness import parse_arguments, run_python
from tests.support.store import serve
from tests.support.tls_store import serve_tls

CASES = proxy.CASES | mount.CASES


def main() -> None:
    links = argparse.ArgumentParser(add_help=False)
    links.add_argument("--link", choices=["tls", "s3"], action="append", help="default: both")
    arguments = parse_arguments(__doc__, list(CASES), more=[links])
    root = arguments.data / "stores"
    (root / "bucket").mkdir(parents=True, exist_ok=True)
    for name in ("large", "small"):
        run_python("-m", "benchmarks.store_inputs", name, root / "bucket")
    with ExitStack() as stack:
        tempfile.tempdir = stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.data))
        stores = {
            link: stack.enter_context(
                serve_tls(root) if link == "tls" else serve(root, profile=link)
            )
            for link in arguments.link or ["tls", "s3"]
        }
        for case in arguments.cases:
            CASES[case](stores, arguments.rounds)


if __name__ == "__main__":
    main()
