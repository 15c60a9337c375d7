import gc

import numpy as np
import pytest

from millpond.tensor_io import open_dataset


@pytest.fixture
def read(tmp_path):
    """The samples of one file, which must be the same streamed and by index."""

    def samples(name, content, **options):
        (tmp_path / name).write_bytes(content)
        streamed = list(open_dataset(tmp_path / name, **options))
        data = open_dataset(tmp_path / name, **options)
        np.testing.assert_equal([data[index] for index in range(len(data))], streamed)
        return streamed

    return samples


@pytest.fixture
def failing_workers(monkeypatch):
    """After a worker's error, torch leaves its iterator in a cycle and waits 5 s for each worker
    when that is collected. This keeps the wait short, and out of later tests."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    yield
    gc.collect()
