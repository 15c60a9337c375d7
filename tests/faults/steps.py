"""Finds the steps of running code, and strikes at one that has not been struck before."""

import sys

_SYSTEM_MODULES = {"posix", "fcntl", "sqlite3", "mmap", "_io"}


def _module_of(frame):
    return frame.f_globals.get("__name__", "") if frame else ""


def _is_ours(frame):
    return _module_of(frame).startswith("millpond.")


def is_signal_check(frame, event, _):
    """Python runs signal handlers as a function begins, and after a call into C."""
    if event != "call" and event != "c_return":
        return False
    return _is_ours(frame) or _is_ours(frame.f_back) or _module_of(frame) == "threading"


def is_system_call(frame, event, function):
    """Only these change what a killed process leaves behind."""
    if event != "c_return":
        return False
    return (function.__module__ or type(function.__self__).__module__) in _SYSTEM_MODULES


def step_of(frame, depth):
    """The instruction, and the innermost `depth` of ours that led to it. None if none did."""
    step = [(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti)]
    while frame and len(step) <= depth:
        if _is_ours(frame):
            step.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
        frame = frame.f_back
    return tuple(step) if step[1:] else None


def describe(step):
    return " < ".join(f"{file}:{line}+{offset}" for file, line, offset in dict.fromkeys(step))


class Aim:
    """`watch` is a profile function that calls `strike(step)` once.

    It does so at the first step that is not in `struck`, after letting `delay` such steps pass.
    """

    def __init__(self, is_step, strike, *, struck, depth, delay=0):
        self._is_step, self._strike = is_step, strike
        self._struck, self._depth, self._delay = struck, depth, delay
        self.step = None

    def watch(self, frame, event, argument):
        if self.step or not self._is_step(frame, event, argument):
            return
        if not (step := step_of(frame, self._depth)) or step in self._struck:
            return
        self._delay -= 1
        if self._delay < 0:
            self.step = step
            sys.setprofile(None)
            self._strike(step)
