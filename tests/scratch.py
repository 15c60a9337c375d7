"""Tests' folders, emptied as the run goes on: kept to the end, they would fill many gigabytes."""

import shutil
import time
from collections import deque

# A cache notes its last uses shortly after a test, and would warn in the next if its folder went.
GRACE_SECONDS = 10


class Scratch:
    def __init__(self, clock=time.monotonic):
        self._clock = clock
        self._finished = deque()

    def retire(self, folders):
        """Takes a passed test's folders, and empties those that have had their grace."""
        now = self._clock()
        self._finished.extend((now, folder) for folder in folders)
        while self._finished and now - self._finished[0][0] >= GRACE_SECONDS:
            _, folder = self._finished.popleft()
            shutil.rmtree(folder, ignore_errors=True)
            # Else pytest would hand the name out again, and a process remembers caches by path.
            folder.mkdir(exist_ok=True)
