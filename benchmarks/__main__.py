"""Reruns the benchmarks, and redraws their tables and chart in docs/performance.md.

    python -m benchmarks [NAME [CASE...]]

The page says what to run: each table stands between `<!-- figures: NAME CASE... -->` and
`<!-- end -->`. Arguments choose the tables whose marker starts with them.
"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks.chart import draw_chart
from benchmarks.harness import FIGURES_VARIABLE

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
TABLE = re.compile(r"(<!-- figures: (.+?) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def measure(arguments: str) -> list[dict[str, Any]] | None:
    """The figures that one benchmark reports, or None if it fails."""
    with tempfile.NamedTemporaryFile("r") as figures:
        command = [sys.executable, "-m", *f"benchmarks.{arguments}".split()]
        variables = os.environ | {FIGURES_VARIABLE: figures.name}
        failed = subprocess.run(command, cwd=PAGE.parent.parent, env=variables).returncode
        return None if failed else [json.loads(line) for line in figures]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def table_of(arguments: str, figures: list[dict[str, Any]]) -> str:
    lines = ["| Figure | Measured | Target | Medians behind it |", "|---|---|---|---|"]
    for it in figures:
        target = ""
        if (least := it["at_least"]) is not None:
            target = f"≥ {number(least)}: {'met' if it['figure'] >= least else '**missed**'}"
        elif (most := it["at_most"]) is not None:
            target = f"≤ {number(most)}: {'met' if it['figure'] <= most else '**missed**'}"
        behind = "; ".join(f"{name} {number(value)}" for name, value in it["medians"].items())
        lines.append(f"| {it['claim']} | {number(it['figure'])} | {target} | {behind} |")
    lines += ["", f"`python -m benchmarks.{arguments}`, {date.today()}, {describe_machine()}.", ""]
    return "\n".join(lines)


def describe_machine() -> str:
    facts = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = found[1] if (found := re.search(r"model name\s*: (.+)", facts)) else platform.machine()
    vectors = "AVX-512" if "avx512f" in facts else "AVX2" if "avx2" in facts else ""
    return f"{os.cpu_count()} cores of {name}" + f" with {vectors}" * bool(vectors)


def main() -> None:
    wanted, failures = " ".join(sys.argv[1:]), []
    chosen = [it[2] for it in TABLE.finditer(PAGE.read_text()) if it[2].startswith(wanted)]
    if not chosen:
        sys.exit(f"{PAGE.name} has no table for {wanted!r}")
    for arguments in chosen:
        print(f"== {arguments}", flush=True)
        if (figures := measure(arguments)) is None:
            failures.append(arguments)
        elif figures:  # a benchmark that lacks its hardware reports nothing
            page = PAGE.read_text()
            old = next(it for it in TABLE.finditer(page) if it[2] == arguments)
            PAGE.write_text(
                page[: old.start(3)] + table_of(arguments, figures) + page[old.end(3) :]
            )
    tables = [(it[2].split()[0], it[3]) for it in TABLE.finditer(PAGE.read_text())]
    PAGE.with_suffix(".svg").write_text(draw_chart(tables))
    if failures:
        sys.exit(f"these failed, and their tables are as they were: {', '.join(failures)}")


if __name__ == "__main__":
    main()
