"""Adjusts modules in every Python process that the tests start, as they are imported."""

import os
import sys
from importlib.machinery import PathFinder


def ask_twice_only_after_long(retries):
    """Tests count requests, and on a busy machine a loopback reply can take half a second."""
    retries.usual_waits = retries._MIN_OVERDUE_SECONDS, retries._FIRST_OVERDUE_SECONDS
    retries._MIN_OVERDUE_SECONDS = retries._FIRST_OVERDUE_SECONDS = 10.0


def make_workers_lag(base):
    """For `pytest --lag`: a worker dawdles before a task, and after it has woken a caller."""
    if not os.environ.get("TESTS_LAG"):
        return
    import random
    import threading
    import time
    from collections import Counter

    dice, sleep, naps = random.Random(), time.sleep, Counter()
    settle, next_task = base.Task._settle, base.Workers._next_task

    def nap(chance):
        test = os.environ.get("PYTEST_CURRENT_TEST")
        is_worker = threading.get_ident() != threading.main_thread().ident
        if is_worker and dice.random() < (chance if naps[test] < 60 else chance / 100):
            naps[test] += 1
            sleep(dice.uniform(0.01, 0.06))

    def settle_and_nap(task, result, error):
        settle(task, result, error)
        nap(0.8)

    def nap_before_task(workers):
        if task := next_task(workers):
            nap(0.2)
        return task

    base.Task._settle, base.Workers._next_task = settle_and_nap, nap_before_task


def read_service_models_once(loaders):
    """Each test has a new S3 session, which would spend a fifth of a second on botocore's data."""
    import functools

    loaders.create_loader = functools.cache(loaders.create_loader)


ADJUSTMENTS = {
    "botocore.loaders": read_service_models_once,
    "millpond.fs._stores.transport._retries": ask_twice_only_after_long,
    "millpond.cache._base": make_workers_lag,
}


class AdjustingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in ADJUSTMENTS or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module):
            execute(module)
            ADJUSTMENTS[name](module)

        spec.loader.exec_module = execute_and_adjust
        return spec


sys.meta_path.insert(0, AdjustingFinder)
