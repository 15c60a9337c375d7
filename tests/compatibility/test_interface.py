import pytest

import millpond.engine as mp
from millpond.fs import CachedFileSystem
from tests.compatibility.interface import breaks, describe, from_text
from tests.compatibility.scene import RELEASES


def recorded(release):
    return from_text((release / "interface.txt").read_text())


@pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda it: it.name)
def test_everything_that_a_release_offered_is_still_there(release):
    found = breaks(recorded(release), describe())
    assert not found, "\n".join(found)


def test_changes_to_the_real_code_are_found(monkeypatch):
    monkeypatch.setattr(mp, "__all__", [name for name in mp.__all__ if name != "tanh"])
    monkeypatch.setattr(CachedFileSystem, "prefetch", lambda self, paths, *, wait=False: None)
    monkeypatch.delattr(mp.Tensor, "__rmatmul__")
    found = breaks(recorded(RELEASES / "0.1.0"), describe())
    assert {
        "call millpond.engine.tanh is gone",
        "call millpond.engine.Tensor.__rmatmul__ is gone",
        "call millpond.fs.CachedFileSystem.prefetch was (paths, *, wait=True), "
        "and is (paths, *, wait=False)",
    } <= set(found)


@pytest.mark.parametrize(
    ("before", "after", "is_compatible"),
    [
        ("(a, b=1)", "(a, b=1, *, c=None)", True),
        ("(a, b)", "(a, b=2)", True),
        ("(a, /)", "(renamed, /)", True),
        ("(a, *, b=1, c=2)", "(a, *, c=2, b=1)", True),
        ("(a, *, b=1)", "(a, b=1)", True),
        ("(a, *args, **options)", "(a, *items, new=1, **rest)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b)", "(a, /, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *, b=1)", "(a, **options)", False),
        ("(a, *rest)", "(a, b=1, *rest)", False),
        ("(a, **options)", "(a)", False),
    ],
)
def test_signature_may_only_accept_more(before, after, is_compatible):
    assert (not breaks({"call f": before}, {"call f": after})) == is_compatible


def test_settings_and_flags_may_be_added_but_not_changed():
    released = from_text("setting size = 4\ncommand m run\noption m run --raw = flag\n")
    additions = {"setting new": "1", "command m chat": "", "option m chat --url": "one, required"}
    assert not breaks(released, released | additions)
    assert breaks(released, {"setting size": "8", "option m run --url": "one, required"}) == [
        "setting size was 4, and is 8",
        "command m run is gone",
        "option m run --raw is gone",
        "option m run --url is new and required",
    ]
