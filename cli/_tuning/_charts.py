"""Line charts as SVG that needs no script, font or style sheet."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 520, 330
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 490, 72, 282
_COLOURS = ("#0072b2", "#d55e00")  # told apart under the common kinds of colour blindness
_LABEL_ROOM = 62


class Line(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    colour: int = 0
    is_dashed: bool = False


class Axis(NamedTuple):
    title: str
    format: Callable[[float], str]


def chart(lines: Sequence[Line], x: Axis, y: Axis, *, in_steps: bool = False) -> str:
    """The x axis is logarithmic, or with `in_steps` has its values evenly spaced."""
    values = sorted({at for line in lines for at, _ in line.points})
    places = range(len(values)) if in_steps else [math.log(max(at, 1)) for at in values]
    reach = places[-1] - places[0]
    across = {
        at: _LEFT + (_RIGHT - _LEFT) * ((place - places[0]) / reach if reach else 0.5)
        for at, place in zip(values, places, strict=True)
    }
    ticks = _ticks(max(height for line in lines for _, height in line.points))

    def down(height: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * height / ticks[-1]

    title = f"{y.title} by {x.title}"
    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    parts.append(_text(12, 22, title, 'font-size="15" font-weight="600"'))
    for tick in ticks:
        parts.append(f'<path d="M{_LEFT} {down(tick):.1f}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 10, down(tick) + 4, y.format(tick), 'text-anchor="end"'))
    labelled = math.inf
    for at in reversed(values):
        if labelled - across[at] >= _LABEL_ROOM:
            labelled = across[at]
            parts.append(f'<path d="M{labelled:.1f} {_BOTTOM}v5" stroke="#888"/>')
            parts.append(_text(labelled, _BOTTOM + 19, x.format(at), 'text-anchor="middle"'))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 9, x.title, 'text-anchor="middle"'))
    for number, line in enumerate(lines):
        colour = _COLOURS[line.colour]
        pen = f'fill="none" stroke="{colour}" stroke-width="2"'
        pen += ' stroke-dasharray="5 4"' * line.is_dashed
        path = " ".join(f"{across[at]:.1f},{down(height):.1f}" for at, height in line.points)
        parts.append(f'<polyline points="{path}" {pen}/>')
        for at, height in line.points:
            tip = escape(f"{line.label or y.title} at {x.format(at)}: {y.format(height)}")
            parts.append(
                f'<circle cx="{across[at]:.1f}" cy="{down(height):.1f}" r="3" stroke="{colour}" '
                f'fill="{"white" if line.is_dashed else colour}"><title>{tip}</title></circle>'
            )
        if line.label:
            row = sum(other.colour == line.colour for other in lines[:number])
            left, top = _LEFT + 210 * line.colour, 40 + 16 * row
            parts.append(f'<path d="M{left} {top}h24" {pen}/>')
            parts.append(_text(left + 30, top + 4, line.label))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12" fill="#222">\n'
        + "\n".join(parts)
        + "\n</svg>"
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _ticks(highest: float) -> list[float]:
    """Round values from 0 to just above the highest."""
    highest = highest or 1
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * it for it in (1, 2, 5, 10) if unit * it * 5.001 >= highest)
    return [step * count for count in range(math.ceil(highest / step - 1e-9) + 1)]
