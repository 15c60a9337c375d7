"""Replays a trace under other settings, and advises on them."""

from ._advice import Advice
from ._events import Trace, read_trace
from ._link import Link, link_in
from ._outcomes import Outcome
from ._report import Report, report_on_link, report_on_trace

__all__ = [
    "Advice",
    "Link",
    "Outcome",
    "Report",
    "Trace",
    "link_in",
    "read_trace",
    "report_on_link",
    "report_on_trace",
]
