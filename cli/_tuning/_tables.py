"""A report as sentences and tables, which the terminal and the page share."""

import shutil
import textwrap
from typing import NamedTuple

from ...cache._base import format_duration, format_setting, format_size
from ...cache._tuning.analysis import Advice, Outcome, Report
from .._terminal import one_line, print_table

_LINK_SOURCES = {"probe": "as probed", "trace": "as traced", "assumed": "assumed"}
_OUTCOME_HEADS = ["block", "disk", "hit rate", "fetched", "requests", "wait"]
_OUTCOME_HEADS += ["optimal hits", "optimal bytes"]


class Table(NamedTuple):
    title: str
    heads: list[str]
    rows: list[list[str]]
    align: str


def summary(report: Report) -> list[str]:
    lines, link = [], report.link
    if trace := report.trace:
        lines.append(
            f"{_counted(trace.reads, 'read', 'reads')} of {format_size(trace.bytes_read)} from "
            f"{_counted(trace.objects, 'object', 'objects')}, by "
            f"{_counted(trace.processes, 'process', 'processes')} in "
            f"{format_duration(trace.seconds)}. Replayed from an empty cache, with memory_bytes = "
            f"{format_setting('memory_bytes', trace.memory_bytes)}."
        )
    lines.append(
        f"The store, {_LINK_SOURCES[link.source]}: {format_duration(link.latency_seconds)} to the "
        f"first byte, {format_size(link.stream_bytes_per_second)}/s for one request, "
        f"{format_size(link.total_bytes_per_second)}/s in all."
    )
    return lines + report.notes


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _outcome_row(outcome: Outcome) -> list[str]:
    return [
        format_setting("block_size", outcome.block_size),
        format_setting("disk_bytes", outcome.disk_bytes),
        f"{outcome.hit_rate:.1%}",
        format_size(outcome.bytes_fetched),
        f"{outcome.requests:,}",
        format_duration(outcome.wait_seconds),
        f"{outcome.optimal_hit_rate:.1%}",
        format_size(outcome.optimal_bytes_fetched),
    ]


def tables(report: Report) -> list[Table]:
    if not (report.current and report.recommended):
        return []
    align = ">" * len(_OUTCOME_HEADS)
    staleness = [
        [
            format_setting("max_staleness", it.max_staleness),
            f"{it.revalidations:,}",
            format_duration(it.wait_seconds),
            f"{it.outdated_answers:,}",
        ]
        for it in report.by_staleness
    ]
    ends = [("current", report.current), ("recommended", report.recommended)]
    found = [
        Table("By disk size", _OUTCOME_HEADS, list(map(_outcome_row, report.by_disk_size)), align),
        Table(
            "By block size", _OUTCOME_HEADS, list(map(_outcome_row, report.by_block_size)), align
        ),
        Table(
            "By staleness",
            ["max_staleness", "revalidations", "wait, at most", "outdated answers"],
            staleness,
            ">>>>",
        ),
        Table(
            "Before and after",
            ["settings", *_OUTCOME_HEADS],
            [[name, *_outcome_row(outcome)] for name, outcome in ends],
            f"<{align}",
        ),
    ]
    return [table for table in found if table.rows]


def headline(advice: Advice) -> str:
    value, current = (format_setting(advice.setting, it) for it in (advice.value, advice.current))
    table = one_line(f'[prefix."{advice.prefix}"]') + " " if advice.prefix else ""
    return f"{table}{advice.setting} = {value}" + f" (now {current})" * (value != current)


def print_report(report: Report) -> None:
    width = max(40, min(shutil.get_terminal_size().columns, 100))
    for line in summary(report):
        print(textwrap.fill(one_line(line), width, break_on_hyphens=False))
    for table in tables(report):
        print(f"\n{table.title}")
        print_table([table.heads, *table.rows], align=table.align)
    print("\nRecommended")
    for advice in (*report.recommendations, *report.by_prefix):
        reason = textwrap.fill(advice.reason, width - 4, break_on_hyphens=False)
        print(f"{headline(advice)}\n{textwrap.indent(reason, '    ')}")
