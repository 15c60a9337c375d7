"""A model on the Hub is found by its page's address, and a GGUF file by its quantization."""

import pytest
from huggingface_hub import constants

from millpond.engine.models import load_model
from tests.support.gguf_files import write_gguf
from tests.support.web import Hub, Site, running

FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_S.gguf",
    "m.bf16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    "a-Q5_0.gguf",
    "b-Q5_0.gguf",
]


@pytest.fixture
def hub(tiny, monkeypatch, tmp_path):
    write_gguf(tmp_path / "one", tiny(), "F32")
    (tmp_path / "Q8_0").mkdir()
    write_gguf(tmp_path / "Q8_0/m-Q8_0.gguf", tiny(), "F32", split=12)
    files = dict.fromkeys(FILES, (tmp_path / "one").read_bytes())
    files |= {f"Q8_0/{each.name}": each.read_bytes() for each in (tmp_path / "Q8_0").iterdir()}
    with running(Site()) as site, running(Hub(site)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        hub.commit("org/files", files)
        hub.commit("org/files", {"old-Q4_K_M.gguf": files[FILES[0]]}, "v1")
        hub.commit("org/folder", {each.name: each.read_bytes() for each in tiny().iterdir()})
        yield hub


def test_each_way_to_name_a_model(hub, tiny, monkeypatch):
    chosen = {
        "hf://org/files:Q4_K_M": "/m-Q4_K_M.gguf",
        "hf://org/files:ud-q4_k_m": "/m-UD-Q4_K_M.gguf",
        "hf://org/files:F16": "/m.f16.gguf",
        "hf://org/files:Q8_0": "/Q8_0/m-Q8_0-00001-of-00002.gguf",
        "hf://org/files@v1:Q4_K_M": "/old-Q4_K_M.gguf",
        "hf://org/files:Q4_K_M@v1": "/old-Q4_K_M.gguf",
        "hf.co/org/files:Q4_K_S": "/m-Q4_K_S.gguf",
        "https://huggingface.co/org/files/blob/main/m.f16.gguf": "/m.f16.gguf",
        "https://huggingface.co/org/files?show_file_info=m.bf16.gguf": "/m.bf16.gguf",
        "https://huggingface.co/org/files/tree/v1": "hf://org/files@",
        "https://huggingface.co/org/folder/": "hf://org/folder@",
        "huggingface.co/org/folder/tree/main?library=transformers#usage": "hf://org/folder@",
    }
    expected = list(load_model(tiny()).generate([5, 6], 3))
    for url, name in chosen.items():
        with load_model(url) as model:
            assert name in repr(model), url
            assert list(model.generate([5, 6], 3)) == expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert list(load_model("hf://org/files:Q4_K_M").generate([5, 6], 3)) == expected


def test_a_name_that_chooses_nothing_says_what_would(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url, message in {
        "hf://org/files:Q4_K": "no GGUF file for Q4_K; .* Q4_K_M, Q4_K_S, Q5_0, Q8_0, bf16, f16",
        "hf://org/files:Q5_0": r"in several files \(.*a-Q5_0.gguf.*b-Q5_0.gguf",
        "hf://org/files": "several GGUF files; choose one of Q4_K_M, .* :Q4_K_M",
        "hf://org/folder:Q4_K_M": "holds no GGUF file; leave out :Q4_K_M",
        "org/files:Q4_K_M": "does not exist here; .* write hf://org/files:Q4_K_M",
        "org/Model-0.5B": "does not exist here; .* write hf://org/Model-0.5B",
    }.items():
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            load_model(url)
