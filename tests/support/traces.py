"""Traces written directly, for patterns too long to record."""

import json

import numpy as np

from millpond.cache._tuning import _trace_format as form
from millpond.cache._tuning.analysis._events import EVENT


def _segment(kind, body):
    length = form.HEADER.size + len(body)
    return form.HEADER.pack(form.MAGIC, form.FORMAT_VERSION, kind, length) + body


def write_trace(
    path, sizes, objects, starts, counts, *, processes=1, urls=None, reopens=False, **settings
):
    """Read number n is of `objects[n]`, a millisecond after the last, by the processes in turn.

    With `reopens`, each read first asks for its object's version, as `cat_file` does.
    """
    objects, starts, counts = np.broadcast_arrays(objects, starts, counts)
    with open(path, "wb") as file:

        def note(*fields):
            offset, text = file.tell(), json.dumps(fields).encode()
            file.write(_segment(form.NOTE_SEGMENT, text + b" " * (-len(text) % 8)))
            return offset

        usual = {"block_size": 2**22, "memory_bytes": 0, "disk_bytes": 50 * 2**30}
        note("settings", usual | {"max_staleness": 60, "concurrency": 32} | settings)
        urls = urls or [f"s3://bucket/{at}" for at in range(len(sizes))]
        notes = np.array(
            [note("object", url, url, size, None) for url, size in zip(urls, sizes, strict=True)]
        )
        topics = np.array([note("topic", url) for url in urls])
        step = 2**14 * processes
        for since in range(0, len(starts), step):
            for process in range(processes):
                turn = np.arange(since + process, min(since + step, len(starts)), processes)
                events = np.zeros(len(turn), EVENT)
                events["start"] = events["extra"] = starts[turn]
                events["count"], events["seconds"] = counts[turn], turn / 1000
                events["tag"] = notes[objects[turn]] + form.READ
                if reopens:
                    events = events.repeat(2)
                    for field in ("start", "count", "extra"):
                        events[field][::2] = 0
                    events["tag"][::2] = topics[objects[turn]] + form.QUESTION
                owner = form.OWNER.pack(file.tell(), process, 1e9)
                file.write(_segment(form.EVENT_SEGMENT, owner + events.tobytes()))
    return path
