"""Striking a call at each place in turn where Python looks for signals."""

import itertools
import sys


def at_every_step(call, strike, *, stride=1):
    """Runs `call(step)` again and again, with `strike()` one step later each time.

    Yields the step after each run that was struck. KeyboardInterrupt is swallowed.
    """
    for step in itertools.count(1, stride):
        left = step

        def count(frame, event, called):
            nonlocal left
            if getattr(called, "__name__", "") == "__enter__":
                return  # newer Pythons report it as a call, but look for no signal after it
            if event in ("call", "c_return") and frame.f_code is not at_every_step.__code__:
                left -= 1
                if not left:
                    strike()

        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # a struck finalizer
        try:
            sys.setprofile(count)
            call(step)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
            sys.unraisablehook = hook
        if left > 0:
            return
        yield step


def ctrl_c():
    raise KeyboardInterrupt
