"""The table of libraries and spellings in docs/filesystem.md is true, its "no"s included."""

from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset
import pyarrow.parquet
import pytest
import zarr

from tests.support.store import serve

dd, duckdb, polars, xarray = map(
    pytest.importorskip, ("dask.dataframe", "duckdb", "polars", "xarray")
)

NUMBERS = np.arange(100) * 7
SPELLINGS = ("chained", "scheme", "filesystem", "file")


def documented():
    page = (Path(__file__).parents[3] / "docs/filesystem.md").read_text()
    rows = page[page.index("| Library | `millpond::") :].split("\n\n")[0].splitlines()[2:]
    for row in rows:
        library, *cells = (cell.strip() for cell in row.strip("|").split("|"))
        for spelling, cell in zip(SPELLINGS, cells, strict=True):
            yield pytest.param(library, spelling, cell != "no", id=f"{library}-{spelling}")


def duck(source, fs):
    # Left to itself, DuckDB downloads an extension for a URL that it does not know.
    alone = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=alone) as connection:
        connection.register_filesystem(fs)
        return connection.read_parquet(source).fetchnumpy()


def spelled(key):
    path, fs = f"bucket/{key}", fsspec.filesystem("millpond+s3")
    return SimpleNamespace(
        chained=f"millpond::s3://{path}",
        scheme=f"millpond+s3://{path}",
        path=path,
        fs=fs,
        open=lambda: fs.open(path),
    )


READERS = {
    "pandas": {
        "chained": lambda it: pd.read_parquet(it.chained),
        "scheme": lambda it: pd.read_parquet(it.scheme),
        "filesystem": lambda it: pd.read_parquet(it.path, filesystem=it.fs),
        "file": lambda it: pd.read_parquet(it.open()),
    },
    "pyarrow": {
        "chained": lambda it: pyarrow.parquet.read_table(it.chained),
        "scheme": lambda it: pyarrow.parquet.read_table(f"fsspec+{it.scheme}"),
        "filesystem": lambda it: pyarrow.parquet.read_table(it.path, filesystem=it.fs),
        "file": lambda it: pyarrow.parquet.read_table(it.open()),
    },
    "Polars": {
        "chained": lambda it: polars.read_parquet(it.chained),
        "scheme": lambda it: polars.read_parquet(it.scheme, use_pyarrow=True),
        "filesystem": lambda it: polars.scan_pyarrow_dataset(
            pyarrow.dataset.dataset(it.path, filesystem=it.fs)
        ).collect(),
        "file": lambda it: polars.read_parquet(it.open()),
    },
    "DuckDB": {
        "chained": lambda it: duck(it.chained, it.fs),
        "scheme": lambda it: duck(it.scheme, it.fs),
        "filesystem": lambda it: duck(it.scheme.replace("t.parquet", "*.parquet"), it.fs),
        "file": lambda it: duck(it.open(), it.fs),
    },
    "xarray": {
        "chained": lambda it: xarray.open_zarr(it.chained),
        "scheme": lambda it: xarray.open_zarr(it.scheme),
        "filesystem": lambda it: xarray.open_zarr(it.fs.get_mapper(it.path)),
        "file": lambda it: xarray.open_dataset(it.fs.open("bucket/t.nc"), engine="h5netcdf"),
    },
    "Dask": {
        "chained": lambda it: dd.read_parquet(it.chained).compute(),
        "scheme": lambda it: dd.read_parquet(it.scheme).compute(),
        "filesystem": lambda it: dd.read_parquet(it.path, filesystem=it.fs).compute(),
        "file": lambda it: dd.read_parquet(it.open()).compute(),
    },
    "zarr": {
        "chained": lambda it: zarr.open(it.chained, mode="r"),
        "scheme": lambda it: zarr.open(it.scheme, mode="r"),
        "filesystem": lambda it: zarr.open(it.fs.get_mapper(it.path), mode="r"),
        "file": lambda it: zarr.open(it.fs.open("bucket/t.nc"), mode="r"),
    },
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("origin")) as store:
        pd.DataFrame({"n": NUMBERS}).to_parquet(store.bucket / "t.parquet")
        dataset = xarray.Dataset({"n": ("x", NUMBERS)})
        dataset.to_zarr(store.bucket / "t.zarr", zarr_format=2)
        dataset.to_netcdf(store.bucket / "t.nc", engine="h5netcdf")
        yield store


@pytest.mark.parametrize(("library", "spelling", "works"), list(documented()))
def test_a_spelling_reads_through_the_cache_unless_the_table_says_no(
    library, spelling, works, samples, monkeypatch, tmp_path
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", samples.endpoint)
    monkeypatch.chdir(tmp_path)  # a library that does not know a URL takes it for a local path

    def read():
        source = spelled("t.zarr" if library in ("xarray", "zarr") else "t.parquet")
        return np.asarray(READERS[library][spelling](source)["n"])

    if not works:
        with pytest.raises((FileNotFoundError, TypeError, ValueError, duckdb.IOException)):
            read()
        return
    samples.reset()
    np.testing.assert_equal(read(), NUMBERS)
    assert samples.reset()["bytes"] > 0
    np.testing.assert_equal(read(), NUMBERS)
    assert samples.requests() == 0
