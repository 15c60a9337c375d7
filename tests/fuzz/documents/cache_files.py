"""Traces, through all of `millpond tune`, and config files."""

import json
import warnings

from millpond.cache import CacheConfig
from millpond.cache._settings import update_settings
from millpond.cache._tuning import _trace_format as form
from millpond.cache._tuning import analysis  # noqa: F401  (for the fuzzer to instrument)
from tests.support.commands import run_command

from .damage import document, scratch

MIB = 2**20
SETTINGS = {"block_size": 4 * MIB, "memory_bytes": 0, "disk_bytes": 20 * MIB}
SETTINGS |= {"max_staleness": 60, "concurrency": 32}


def trace_bytes(notes, events):
    """An event is (note's number, kind, start, count, extra, seconds, process)."""
    data, offsets = bytearray(), []

    def add(kind, body):
        length = form.HEADER.size + len(body)
        data.extend(form.HEADER.pack(form.MAGIC, form.FORMAT_VERSION, kind, length) + body)

    for note in notes:
        offsets.append(len(data))
        if note[0] == "loop":
            note = ["loop", [offsets[it] for it in note[1]], *note[2:]]
        text = json.dumps(note).encode()
        add(form.NOTE_SEGMENT, text + b" " * (-len(text) % 8))
    for note, kind, start, count, extra, seconds, process in events:
        event = form.EVENT.pack(start, count, extra, offsets[note] + kind, seconds)
        add(form.EVENT_SEGMENT, form.OWNER.pack(len(data), process, 1e9) + event)
    return bytes(data)


def tune(data):
    (path := scratch() / "reads.trace").write_bytes(data)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        return run_command("tune", path, "--html", path.with_suffix(".html"))


def use_trace_bytes(data):
    assert all(line.isprintable() for line in tune(data).splitlines())


def use_trace(data):
    use_trace_bytes(document(data, lambda it: trace_bytes(**it)))


def trace_seeds():
    notes = [
        ["settings", SETTINGS],
        ["object", "a", "s3://bucket/a", 40 * MIB, None],
        ["object", "b", "s3://bucket/b", None, MIB],
        ["topic", "a"],
        ["loop", [1, 2], [[MIB, 2 * MIB], [8 * MIB, 9 * MIB]]],
    ]
    reads = [[1, form.READ, at * MIB, MIB, 0, at, 1] for at in (0, 1, 9)]
    others = [
        [3, form.QUESTION, 0, 5, 0.1, 0, 1],
        [3, form.QUESTION, 0, 6, 0.1, 99, 1],
        [1, form.FETCH, 4 * MIB, 30_000, 0.2, 1, 1],
        [4, form.LOOP, 0, 0, 0, 2, 2],
        [1, form.PREFETCH, 0, 30 * MIB, 0, 3, 2],
        [2, form.MAP, 0, 3 * MIB, 0, 4, 2],
        [2, form.RELEASE, 0, 3 * MIB, 0, 5, 2],
    ]
    return [json.dumps({"notes": notes, "events": it}).encode() for it in (reads, reads + others)]


def trace_bytes_seeds():
    return [trace_bytes(**json.loads(it)) for it in trace_seeds()]


def use_config(data):
    (path := scratch() / "millpond.toml").write_bytes(data)
    config = CacheConfig.load(path)
    config.for_url("s3://bucket/data/a")
    update_settings(path, {"concurrency": 3})
    assert CacheConfig.load(path).concurrency == 3


def config_seeds():
    settings = """\
version = 1
cache_dir = "~/cache"  # a comment
disk-bytes = "1.5 GB"
block_size = 65_536
max_staleness = "1h 30m"
patience = 1e3
offline = true
trace = 'reads.trace'
"""
    prefix = 'prefix."s3://bucket/data/"]\nmax_staleness = inf\n'
    inline = 'prefix = {"https://host/a" = {block_size = "1MiB"}}\n'
    texts = (f"{settings}[{prefix}", settings + inline, f"[tool.millpond]\n{settings}")
    return [it.encode() for it in texts] + [texts[0].encode("utf-16")]
