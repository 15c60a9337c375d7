import pytest

from millpond.engine.models import load_encoder
from tests.engine.encoders.tiny import TEXTS, assert_close, save_bare_encoder


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_an_encoder_gives_what_it_gives_on_the_cpu(gpu, tmp_path, family):
    folder, texts = save_bare_encoder(tmp_path, family), [TEXTS[0], "", TEXTS[0]]
    assert_close(load_encoder(folder, device=gpu).embed(texts), load_encoder(folder).embed(texts))
