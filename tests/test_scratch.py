"""The tests clear up after themselves, so that they fit a small disk."""

from tests.scratch import GRACE_SECONDS, Scratch


def test_a_folder_is_emptied_after_its_grace_and_keeps_its_name(tmp_path):
    early, late = tmp_path / "early", tmp_path / "late"
    for folder in (early, late):
        (folder / "blocks").mkdir(parents=True)
        (folder / "blocks" / "0").write_bytes(b"data")
    scratch = Scratch(iter([0, GRACE_SECONDS - 1, GRACE_SECONDS]).__next__)
    scratch.retire([early])
    scratch.retire([late])
    assert (early / "blocks" / "0").exists()
    scratch.retire([])
    assert list(early.iterdir()) == []
    assert (late / "blocks" / "0").exists()
