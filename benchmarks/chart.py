"""One bar for each target in docs/performance.md: how far its figure is past it, or short of it."""

import math
import re
from collections.abc import Iterable, Iterator
from html import escape
from textwrap import shorten

ROW = re.compile(r"^\| (.+?) \| ([-\d.,e]+) \| ([≥≤]) ([\d.,e-]+): (\S+) \|", re.MULTILINE)
WIDTH, AXIS, ROW_HEIGHT, DOUBLING = 980, 750, 16, 50  # pixels
MAX_DOUBLINGS = 3


def margins(tables: Iterable[tuple[str, str]]) -> Iterator[tuple[str, float, bool]]:
    """(label, how many times better than the target, whether it is met)."""
    for name, table in tables:
        for claim, figure, relation, target, verdict in ROW.findall(table):
            ratio = max(float(figure.replace(",", "")), 1e-9) / max(
                float(target.replace(",", "")), 1e-9
            )
            yield f"{name}: {claim}", ratio if relation == "≥" else 1 / ratio, verdict == "met"


def draw_chart(tables: Iterable[tuple[str, str]]) -> str:
    rows = list(margins(tables))
    height = ROW_HEIGHT * (len(rows) + 3)
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    for power in range(-MAX_DOUBLINGS, MAX_DOUBLINGS + 1):
        x, label = AXIS + power * DOUBLING, f"{2.0**power:g}x" if power else "target"
        parts.append(f'<path d="M{x} 22V{height - 8}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(f'<text x="{x}" y="16" text-anchor="middle">{label}</text>')
    for number, (label, margin, is_met) in enumerate(rows, 2):
        y, colour = number * ROW_HEIGHT, "#2166ac" if is_met else "#d6604d"
        length = DOUBLING * max(-MAX_DOUBLINGS, min(math.log2(margin), MAX_DOUBLINGS))
        parts.append(
            f'<text x="8" y="{y + 10}">{escape(shorten(label, 95, placeholder="…"))}</text>'
        )
        parts.append(
            f'<rect x="{AXIS + min(length, 0):.0f}" y="{y}" width="{max(abs(length), 2):.0f}" '
            f'height="12" fill="{colour}"/>'
        )
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
