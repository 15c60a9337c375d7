"""The engine's threads, and the native loop that runs a table of launches on them.

A launch is a row of the table: (kernel, arguments, tasks, whether to share them). The caller
publishes it by dealing each thread a range of the tasks, then works like any other. A thread
claims tasks from the front of its own range, so that it reads memory in order, and then from the
back of the others', so that nobody waits for a thread that is asleep or has no core. A second
caller that finds the pool taken does its tasks alone. Workers never touch Python.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..jit._compiler import address_of

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Operand, Pointer, Value

SCRATCH_BYTES = 2**20
ROW_WORDS = 4
MAX_TASKS = 2**31 - 1
_RANGE_WORDS = 16
MAX_THREADS = 256
_CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
_SPINS_BEFORE_YIELDING = 128
_POLLS_BEFORE_SLEEPING = 2000  # a millisecond or so, which bridges Python's work between steps


class _Word(IntEnum):
    """The pool's state, as indexes of int64 words. Busy ones have a cache line to themselves."""

    THREADS = 0
    WORKER = 1  # the address of the workers' loop
    STARTED = 2
    TICKETS = 3  # workers that have taken their scratch
    TAKEN = 16
    FINISHED = 48
    ASLEEP = 64
    MUTEX = 80
    CONDITION = 96
    RANGES = 512  # for each thread, its unclaimed tasks (first << 32 | stop), then the row
    SCRATCH = RANGES + MAX_THREADS * _RANGE_WORDS


class _State:
    """Emits accesses to the pool's state."""

    def __init__(self, code: Code, words: Pointer) -> None:
        from ..jit import _values

        self.code, self.words, self._values = code, words, _values

    def get(self, word: Operand) -> Value:
        loaded = self.code.builder.load_atomic((self.words + word).typed(), "acquire", 8)
        return self._values.Value(self.code, loaded)

    def set(self, word: Operand, value: Operand) -> None:
        address = (self.words + word).typed()
        self.code.builder.store_atomic(self.code.value(value).ir, address, "release", 8)

    def update(self, word: Operand, operation: str, value: Operand) -> Value:
        """Returns what the word held before."""
        address, operand = (self.words + word).typed(), self.code.value(value).ir
        before = self.code.builder.atomic_rmw(operation, address, operand, "acq_rel")
        return self._values.Value(self.code, before)

    def replace(self, word: Operand, old: Value, new: Value) -> Value:
        builder = self.code.builder
        outcome = builder.cmpxchg((self.words + word).typed(), old.ir, new.ir, "acq_rel", "acquire")
        return self._values.Value(self.code, builder.extract_value(outcome, 1))

    def libc(self, name: str, *arguments: _Word | Value) -> None:
        words = [(self.words + x).address if isinstance(x, _Word) else x for x in arguments]
        self.code.call(name, self._values.I32, *(word.ir for word in words))

    def scratch(self, thread: Operand) -> Pointer:
        return (self.words + _Word.SCRATCH + thread * (SCRATCH_BYTES // 8)).view("float32")

    def wait(self, polls: Value) -> None:
        code = self.code
        with code.either(polls < _SPINS_BEFORE_YIELDING) as (spinning, yielding):
            with spinning:
                if code.target.is_x86:
                    code.call("llvm.x86.sse2.pause", self._values.VOID)
            with yielding:
                self.libc("sched_yield")

    def range_of(self, thread: Value) -> Value:
        return thread * _RANGE_WORDS + _Word.RANGES

    def has_tasks(self, tasks: Value) -> Value:
        return (tasks >> 32) < (tasks & MAX_TASKS)

    def work(self, thread: Value) -> None:
        """Does tasks until none is unclaimed, by halves of what is left of each range."""
        code, threads = self.code, self.get(_Word.THREADS)
        with code.loop(0, threads) as turn:
            word = self.range_of((thread + turn) % threads)
            tasks, done = code.variable(self.get(word)), code.variable(0)
            with code.repeat(lambda: self.has_tasks(tasks.get())):
                first, stop = tasks.get() >> 32, tasks.get() & MAX_TASKS
                share, is_own = (stop - first + 1) // 2, turn.equals(0)
                rest = tasks.get() + code.select(is_own, share << 32, -share)
                with code.when(self.replace(word, tasks.get(), rest)):
                    # Read only now: an unfinished claim is what keeps the row from changing.
                    row = code.at(self.get(word + 1), "int64")
                    start, scratch = code.select(is_own, first, stop - share), self.scratch(thread)
                    code.run(row.load(0), code.at(row.load(1)), start, start + share, scratch)
                    done.add(share)
                tasks.set(self.get(word))
            with code.when(done.get() > 0):
                self.update(_Word.FINISHED, "add", done.get())


def _emit_worker(code: Code) -> None:
    """A thread's start routine, which is given only the first parameter: the state."""
    state = _State(code, code.arguments)
    thread = state.update(_Word.TICKETS, "add", 1) + 1
    polls = code.variable(0)
    with code.repeat(lambda: code.value(0).equals(0)):
        with code.when(state.has_tasks(state.get(state.range_of(thread)))):
            state.work(thread)
            polls.set(0)
        state.wait(polls.get())
        polls.add(1)
        with code.when(polls.get() > _POLLS_BEFORE_SLEEPING):
            # A launch published just now is missed. That is safe, and the next one wakes us.
            state.libc("pthread_mutex_lock", _Word.MUTEX)
            state.set(_Word.ASLEEP, 1)
            state.libc("pthread_cond_wait", _Word.CONDITION, _Word.MUTEX)
            state.libc("pthread_mutex_unlock", _Word.MUTEX)
            polls.set(0)


def _emit_share(state: _State, row: Pointer) -> None:
    code, null = state.code, state.code.value(0)
    threads, tasks = state.get(_Word.THREADS), row.load(2)
    state.set(_Word.FINISHED, 0)
    with code.loop(0, threads) as thread:
        first, stop = ((n * tasks + threads - 1) // threads for n in (thread, thread + 1))
        state.set(state.range_of(thread) + 1, row.address)
        state.set(state.range_of(thread), first << 32 | stop)
    with code.when(state.get(_Word.STARTED).equals(0)):
        state.set(_Word.STARTED, 1)
        state.libc("pthread_mutex_init", _Word.MUTEX, null)
        state.libc("pthread_cond_init", _Word.CONDITION, null)
        with code.loop(1, state.get(_Word.THREADS)):  # one that fails to start is not missed
            thread = code.stack(1, "int64").address
            state.libc("pthread_create", thread, null, state.get(_Word.WORKER), state.words.address)
    with code.when(state.get(_Word.ASLEEP) > 0):
        state.libc("pthread_mutex_lock", _Word.MUTEX)
        state.set(_Word.ASLEEP, 0)
        state.libc("pthread_cond_broadcast", _Word.CONDITION)
        state.libc("pthread_mutex_unlock", _Word.MUTEX)
    state.work(null)
    polls = code.variable(0)
    with code.repeat(lambda: state.get(_Word.FINISHED) < row.load(2)):
        state.wait(polls.get())
        polls.add(1)


def _emit_runner(code: Code) -> None:
    """Its parameters are the state, the table's bounds as addresses, and the caller's scratch."""
    state = _State(code, code.arguments)
    with code.loop(code.start, code.stop, ROW_WORDS * 8) as address:
        row = code.at(address, "int64")
        has_pool = code.variable(0)
        with code.when(row.load(3) > 0):
            has_pool.set(1 - state.update(_Word.TAKEN, "xchg", 1))
        with code.either(has_pool.get() > 0) as (shared, alone):
            with shared:
                _emit_share(state, row)
                state.set(_Word.TAKEN, 0)
            with alone:
                code.run(row.load(0), code.at(row.load(1)), 0, row.load(2), code.scratch)


@functools.cache
def thread_count() -> int:
    """OMP_NUM_THREADS, as for BLAS; or else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota_cores(), MAX_THREADS)


def _quota_cores() -> int:
    """A container may see every core of its host, and be stopped for using more than a few."""
    try:
        quota, period = _CPU_QUOTA_FILE.read_text().split()
        return max(int(quota) // int(period), 1)
    except (OSError, ValueError):  # no such file, or a quota of "max"
        return MAX_THREADS


def private_memory(size: int) -> tuple[mmap.mmap, int]:
    """Zeroed pages that cost nothing until touched, and their address."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def runner() -> Callable[[int, int, int], None]:
    """The native `run(first_row_address, end_address, scratch_address)`. It releases the GIL."""
    libc: Any = ctypes.CDLL(None)
    libc.calloc.restype, libc.calloc.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 2
    # Never freed, because workers outlive the interpreter.
    if not (block := libc.calloc(thread_count() + 1, SCRATCH_BYTES)):
        raise MemoryError("there is no memory for the engine's threads; lower OMP_NUM_THREADS")
    state = block + -block % mmap.PAGESIZE
    words = (ctypes.c_int64 * _Word.SCRATCH).from_address(state)
    words[_Word.THREADS], words[_Word.WORKER] = thread_count(), address_of((_emit_worker,))

    def forget_workers() -> None:
        words[_Word.STARTED :] = [0] * (_Word.SCRATCH - _Word.STARTED)

    os.register_at_fork(after_in_child=forget_workers)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
    return functools.partial(signature(address_of((_emit_runner,))), state)
