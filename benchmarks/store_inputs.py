"""Writes one input of benchmarks.stores into a bucket's folder, unless it is there.

python -m benchmarks.store_inputs NAME FOLDER
"""

import os
import sys
from pathlib import Path

LARGE_BYTES = 10**9
SMALL_COUNT, SMALL_BYTES = 4000, 20_000


def large(path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(os.urandom(LARGE_BYTES // 100) for _ in range(100))


def small(path: Path) -> None:
    path.mkdir()
    for number in range(SMALL_COUNT):
        (path / f"{number:05}").write_bytes(os.urandom(SMALL_BYTES))


def _write_table(path: Path, *, rows: int, columns: int, group_rows: int) -> None:
    import numpy as np
    import pyarrow.parquet

    dice = np.random.default_rng(rows)
    table = pyarrow.table({f"c{number}": dice.random(rows) for number in range(columns)})
    pyarrow.parquet.write_table(table, path, row_group_size=group_rows, use_dictionary=False)


def partitioned(path: Path) -> None:
    """300 files of 240 kB, each in a partition of its own."""
    for month in range(10):
        for day in range(30):
            (folder := path / f"month={month}" / f"day={day}").mkdir(parents=True)
            _write_table(folder / "part-0.parquet", rows=5000, columns=6, group_rows=5000)


def wide(path: Path) -> None:
    """248 MB, in which one column has 400 kB in each of 20 row groups."""
    _write_table(path, rows=10**6, columns=31, group_rows=50_000)


def chunked(path: Path) -> None:
    """2,000 chunks of 40 kB, before compression."""
    import numpy as np
    import xarray

    values = np.random.default_rng(0).random((2000, 100, 100), dtype=np.float32)
    dataset = xarray.Dataset({"v": (("time", "y", "x"), values)})
    dataset.to_zarr(path, encoding={"v": {"chunks": (1, 100, 100)}}, zarr_format=2)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    if not (target := Path(folder, name)).exists():
        globals()[name](draft := Path(folder).with_name(f"{name}-{os.getpid()}.draft"))
        draft.rename(target)
        os.sync()
