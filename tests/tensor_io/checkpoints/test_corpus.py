"""Files from each format's own writer, against what its own reader returned."""

import hashlib
import shutil

import pytest

from millpond.tensor_io import FormatError, open_checkpoint

pytestmark = pytest.mark.corpus

REALLY = {
    "error_page.pt": "HTML",
    "lfs_pointer.safetensors": "Git LFS pointer",
    "objects.npy": "pickle",
    "truncated.safetensors": "is a truncated",
}


@pytest.fixture(params=["local", "s3", "http"])
def url_of(request, corpus):
    if request.param == "local":
        return lambda path: f"{corpus}/{path}"
    origin = request.getfixturevalue("origin")
    shutil.copytree(corpus / "checkpoints", origin.bucket / "checkpoints")
    return getattr(origin, request.param)


def described(url):
    return {
        name: {
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
        }
        for name, array in open_checkpoint(url).load().items()
    }


def test_every_checkpoint_matches_by_its_path_and_by_its_own_folder(url_of, corpus_expected):
    for path, tensors in corpus_expected["checkpoints"].items():
        keys = ("dtype", "shape", "sha256")
        expected = {name: {key: about[key] for key in keys} for name, about in tensors.items()}
        assert described(url_of(path)) == expected, path
        if "sharded" in path or "tensorflow" in path:
            assert described(url_of("/".join(path.split("/")[:3]))) == expected, path


def test_refused_files_are_called_what_they_are(url_of, corpus_expected):
    for path in corpus_expected["refused"]:
        with pytest.raises(FormatError, match=REALLY[path.rpartition("/")[2]]):
            open_checkpoint(url_of(path))
