"""Writes mds.zip and megatron.zip with the formats' own writers.

    python write.py    # made with mosaicml-streaming 0.13.0 and megatron-core 0.16.1

The tests take the rows and the documents from here.
"""

import decimal
import shutil
import tempfile
from pathlib import Path

import numpy as np

NUMBERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS += ["float16", "float32", "float64"]
COLUMNS = {name: name for name in (*NUMBERS, "bytes", "str", "int", "json", "ndarray")}
COLUMNS |= {"typed": "ndarray:uint16", "shaped": "ndarray:float32:2,3", "png": "png"}
COLUMNS |= {name: name for name in ("str_int", "str_float", "str_decimal")}
COMPRESSIONS = [None, "zstd:3", "gz", "bz2"]
# Each document is a list of sequences.
DOCUMENTS = [[[1, 2, 3], [4]], [[50_000, 0, 7, 8, 9]], [[]], [[10, 11], [12, 13, 14]]]


def row(n):
    """Every column but the picture."""
    return {name: np.dtype(name).type(n) for name in NUMBERS} | {
        "bytes": bytes(range(n)),
        "str": "é" * n,
        "int": -(2**40) * n,
        "json": {"k": [n, None]},
        "ndarray": np.arange(2 * n * 40 + 2, dtype=["i1", "u4", "f8"][n % 3]).reshape(2, -1),
        "typed": np.arange(n + 1, dtype=np.uint16),
        "shaped": np.full((2, 3), n / 2, np.float32),
        "str_int": 10**30 + n,
        "str_float": n / 3,
        "str_decimal": decimal.Decimal(n) / 8,
    }


def write_mds(folder):
    from PIL import Image
    from streaming.base.format.mds.writer import MDSWriter

    for compression in COMPRESSIONS:
        out = str(folder / str(compression).partition(":")[0].lower())
        with MDSWriter(out=out, columns=COLUMNS, compression=compression, size_limit=4096) as mds:
            for n in range(6):
                mds.write(row(n) | {"png": Image.new("L", (2, 2), n)})


def write_megatron(folder):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for name, dtype in {"short": np.uint16, "long": np.int32, "multimodal": np.int64}.items():
        builder = IndexedDatasetBuilder(f"{folder}/{name}.bin", dtype, name == "multimodal")
        for document in DOCUMENTS:
            for sequence in document:
                builder.add_item(torch.tensor(sequence, dtype=torch.int64))
            builder.end_document()
        builder.finalize(f"{folder}/{name}.idx")
    merged = IndexedDatasetBuilder(f"{folder}/merged.bin", np.uint16)
    for _ in range(2):
        merged.add_index(f"{folder}/short")
    merged.finalize(f"{folder}/merged.idx")


if __name__ == "__main__":
    for name, write in {"mds": write_mds, "megatron": write_megatron}.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch))
            shutil.make_archive(str(Path(__file__).with_name(name)), "zip", scratch)
