"""A report as one HTML page that loads nothing and runs nothing."""

from functools import partial
from itertools import groupby
from operator import attrgetter

import jinja2

from ...cache._base import format_duration, format_setting, format_size
from ...cache._tuning.analysis import Outcome, Report
from .._terminal import one_line
from ._charts import Axis, Line, chart
from ._tables import Table, headline, summary, tables


def _whole(count: float) -> str:
    return f"{count:,.0f}" if count == round(count) else ""


_BLOCK_SIZE = attrgetter("block_size")
_MEASURES = {
    "hit_rate": Axis("Hit rate", "{:.0%}".format),
    "bytes_fetched": Axis("Bytes fetched", format_size),
    "requests": Axis("Requests", _whole),
    "wait_seconds": Axis("Estimated wait", format_duration),
}
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>millpond tune: {{ name }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
       max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h1, td { overflow-wrap: anywhere; }
h2 { margin: 1.6em 0 .4em; border-bottom: 1px solid #ccc; }
dt { font: 600 15px ui-monospace, monospace; margin-top: .7em; }
.charts { display: grid; gap: 1em;
          grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); }
.table { overflow-x: auto; }
table { border-collapse: collapse; margin-top: .6em; font-variant-numeric: tabular-nums; }
th, td { padding: .15em .8em; text-align: left; border-bottom: 1px solid #eee; }
.number { text-align: right; white-space: nowrap; }
</style>
<h1>millpond tune: {{ name }}</h1>
{% for line in summary %}<p>{{ line }}</p>
{% endfor %}
<h2>Recommended</h2>
<dl>{% for headline, reason in advice %}
<dt>{{ headline }}</dt><dd>{{ reason }}</dd>{% endfor %}
</dl>
{% for table in tables %}
<h2>{{ table.title }}</h2>
<div class="charts">{% for svg in charts.get(table.title, []) %}{{ svg | safe }}{% endfor %}</div>
<div class="table"><table>
{% for row in [table.heads] + table.rows %}{% set tag = "th" if loop.first else "td" %}<tr>
{%- for cell in row %}<{{ tag }}{% if table.align[loop.index0] == ">" %} class="number"{% endif %}>
{{- cell }}</{{ tag }}>{% endfor %}</tr>
{% endfor %}</table></div>
{% endfor %}
</html>
"""


def _lines(outcomes: list[Outcome], x: str, y: str, label: str, colour: int = 0) -> list[Line]:
    """One measure's line, and the optimum's where it has one."""
    rows = [vars(outcome) for outcome in outcomes]
    lines = [Line(label, [(row[x], row[y]) for row in rows], colour)]
    if (best := f"optimal_{y}") in rows[0]:
        lines.append(Line("optimum", [(row[x], row[best]) for row in rows], colour, is_dashed=True))
    return lines


def charts_of(report: Report) -> dict[str, list[str]]:
    """By the title of the table that they go with."""
    if not report.trace:
        return {}
    by_disk, by_block = list[str](), list[str]()
    blocks = Axis("block size", partial(format_setting, "block_size"))
    for field, axis in _MEASURES.items():
        lines = list[Line]()
        for colour, (size, rows) in enumerate(groupby(report.by_disk_size, _BLOCK_SIZE)):
            lines += _lines(
                list(rows), "disk_bytes", field, f"{blocks.format(size)} blocks", colour
            )
        if lines:
            by_disk.append(chart(lines, Axis("disk size", format_size), axis))
        lines = _lines(report.by_block_size, "block_size", field, "millpond")
        by_block.append(chart(lines, blocks, axis, in_steps=True))
    limits = Axis("max_staleness", partial(format_setting, "max_staleness"))
    by_staleness = [
        chart(
            [Line("", [(it.max_staleness, vars(it)[field]) for it in report.by_staleness])],
            limits,
            Axis(field.replace("_", " ").capitalize(), _whole),
            in_steps=True,
        )
        for field in ("revalidations", "outdated_answers")
    ]
    return {"By disk size": by_disk, "By block size": by_block, "By staleness": by_staleness}


def render_page(report: Report, *, name: str) -> str:
    shown = tables(report)
    shown = shown[-1:] + shown[:-1]  # the verdict first
    if report.trace:
        rows = [
            [one_line(it.url), format_size(it.size), f"{it.reads:,}", format_size(it.bytes_read)]
            for it in report.trace.busiest_objects
        ]
        shown.append(Table("Most read", ["object", "size", "reads", "bytes read"], rows, "<>>>"))
    template = jinja2.Environment(autoescape=True).from_string(_PAGE)
    return template.render(
        name=one_line(name),
        summary=summary(report),
        advice=[(headline(it), it.reason) for it in (*report.recommendations, *report.by_prefix)],
        tables=shown,
        charts=charts_of(report),
    )
