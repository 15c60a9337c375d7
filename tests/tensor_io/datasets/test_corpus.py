import hashlib

import numpy as np
import pytest

from millpond.tensor_io import open_dataset

pytestmark = pytest.mark.corpus


def describe(value):
    if isinstance(value, bytes):
        return {"bytes_sha256": hashlib.sha256(value).hexdigest()}
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(value.tobytes()).hexdigest()
        return {"dtype": value.dtype.name, "shape": list(value.shape), "sha256": digest}
    return {"value": value}


@pytest.mark.parametrize("remote", [False, True])
def test_every_dataset_gives_what_its_own_reader_gives(corpus, corpus_expected, origin, remote):
    root = f"{corpus}/"
    if remote:
        root = origin.s3()
        for path in filter(lambda path: path.is_file(), (corpus / "datasets").rglob("*")):
            origin.put(path.relative_to(corpus), path.read_bytes())
    assert corpus_expected["datasets"]
    for pattern, expected in corpus_expected["datasets"].items():
        streamed, data = list(open_dataset(root + pattern)), open_dataset(root + pattern)
        assert len(data) == len(streamed) == expected["length"], pattern
        for index, fields in expected["samples"].items():
            for sample in (data[int(index)], streamed[int(index)]):
                assert {name: describe(value) for name, value in sample.items()} == fields, pattern
