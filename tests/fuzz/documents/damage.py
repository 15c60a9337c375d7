"""Damage that leaves a document well formed, and the files that targets make from one."""

import atexit
import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

_NUMBERS = [0, 1, 2, 3, -1, -2, 7, 64, 65, 10**5, 10**8, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1]
_NUMBERS += [-(2**31), -(2**63), 2**70, 0.5, -0.0, 1e-45, 1e-300, 1e300, float("nan"), float("inf")]
_OTHERS = [None, True, False, "", "a", "\0", "\ud800", "\x1b[2J", "a" * 999, [], {}, [[]], [None]]


def damaged(data, dice, damage_bytes=None):
    """JSON gets another value somewhere. Anything else gets other bytes."""
    try:
        document = [json.loads(data)]
    except (ValueError, RecursionError):
        return damage_bytes(data) if damage_bytes else _with_other_bytes(data, dice)
    places = list(_places(document))
    parent, key = dice.choice(places)
    alike = [it[at] for it, at in places if type(it[at]) is type(parent[key])]
    roll = dice.random()
    if roll < 0.1 and parent is not document:
        del parent[key]
    elif roll < 0.2 and isinstance(parent, list) and parent is not document:
        parent[key:key] = [parent[key]] * dice.choice([1, 1, 3, 70])
    elif roll < 0.45:
        parent[key] = copy.deepcopy(dice.choice(alike))
    elif roll < 0.9 and str(parent[key]).lstrip("-").replace(".", "").isdecimal():
        parent[key] = dice.choice(_NUMBERS)
    else:
        parent[key] = dice.choice(_NUMBERS + _OTHERS * 2)
    return json.dumps(document[0]).encode()


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _with_other_bytes(data, dice):
    at, source = dice.randrange(len(data) + 1), dice.randrange(len(data) + 1)
    other = dice.choice([dice.randbytes(1), b"\xff" * 4, b"\0" * 8, data[source : source + 24]])
    return data[:at] + other + data[at + dice.choice([0, len(other), len(other)]) :]


def document(data, build):
    """What `build` makes of this JSON. If it can make nothing, that counts as a refusal."""
    try:
        return build(json.loads(data))
    except Exception as cause:
        raise ValueError("no file has this form") from cause


@functools.cache
def scratch():
    folder = tempfile.mkdtemp(prefix="millpond-fuzz-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
