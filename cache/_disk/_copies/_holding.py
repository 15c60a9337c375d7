"""Makes and ends pins and leases.

A hold's end is also put in the mtimes of its manifests, which is all that release 0.1.0 looks at.
Each step is ordered so that a kill leaves the old state or the new one, and nothing held for ever.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._base import digest, raise_if_abandoned, shielded
from .._folder import MANIFEST, PIN_MARK_SECONDS, Folder
from .._holds import Hold
from .._locks import polls
from .._whole_files import DATA, is_tree, trees_using
from ._trees import Tree

_LOCK_NAME = "holds"
_PATIENCE_SECONDS = 30.0


@shielded
def lease_tree(tree: Tree, template: Hold, *, seconds: float) -> None:
    """Keep the tree for that long at least. `template` says what it is a copy of."""
    folder = tree.folder
    name, until = digest("lease", template.name, tree.name), time.time() + seconds
    with _changing_holds(folder):
        if earlier := folder.holds.get(name):
            until = max(until, earlier.until or 0)
        _put(folder, _on(tree, template)._replace(name=name, until=until))


@shielded
def pin_tree(tree: Tree, template: Hold) -> Hold:
    """Put the tree in the place of the pin of the same name, and move that pin's links to it."""
    folder = tree.folder
    for name in tree.whole_files:  # whoever follows a link after a power cut checks nothing
        _sync(folder.entry_path(f"{name}/{DATA}"))
        raise_if_abandoned()
    with _changing_holds(folder):
        pin, old = _on(tree, template), folder.holds.get(template.name)
        if old and old.trees != pin.trees and pin.made < old.made <= time.time():
            raise OSError(f"another process has just pinned {pin.url} anew; pin it again")
        if old:
            kept = [link for link in old.links if _leads_into(folder, link, old.trees)]
            pin = pin._replace(links=sorted({*pin.links, *kept}))
        if old and pin.links:
            _put(folder, pin._replace(trees=sorted({tree.name, *old.trees})))
        else:
            _put(folder, pin)
        for link in pin.links:
            _point(Path(link), tree.path)
        if old:
            _put(folder, pin)
            _settle(folder, [it for it in old.trees if it != tree.name], old.whole_files)
    return pin


@shielded
def end_holds(folder: Folder, matches: Callable[[str, str], bool]) -> list[Hold]:
    """End the pins and leases for which `matches(url, tree)`, and remove the pins' links."""
    if not os.path.isdir(folder.root):
        return []
    with _changing_holds(folder):
        ended = [it for it in folder.holds if any(matches(it.url, tree) for tree in it.trees)]
        ended += [it for it in _bare_leases(folder) if matches(it.url, it.trees[0])]
        for hold in ended:
            for link in hold.links:
                if _leads_into(folder, link, hold.trees):
                    os.unlink(link)
            folder.holds.remove(hold.name)
            _settle(folder, hold.trees, hold.whole_files)
    return ended


def all_holds(folder: Folder) -> list[Hold]:
    return [*folder.holds, *_bare_leases(folder)]


@shielded
def forget_expired(folder: Folder) -> None:
    if os.path.isdir(folder.root):
        with _changing_holds(folder):
            pass


def _bare_leases(folder: Folder) -> Iterator[Hold]:
    """Those that release 0.1.0 made, which are only an mtime."""
    for tree in filter(is_tree, folder.names()):
        if folder.is_held(tree) and not folder.holds.on_tree(tree):
            url = "(unnamed)"
            with suppress(ValueError):
                url = json.loads(folder.label(tree) or "")["url"]
            yield Hold(digest(tree), url, [tree], [], 0, _end_of(folder, tree), [], [])


@contextmanager
def _changing_holds(folder: Folder) -> Iterator[None]:
    for waited in polls():
        if folder.locks.try_acquire(_LOCK_NAME):
            break
        if waited > _PATIENCE_SECONDS:
            raise TimeoutError(f"another process has stopped while changing a pin in {folder.root}")
    try:
        folder.holds.remove_expired()
        yield
    finally:
        folder.locks.release(_LOCK_NAME)


def _on(tree: Tree, template: Hold) -> Hold:
    return template._replace(trees=[tree.name], whole_files=tree.whole_files)


def _put(folder: Folder, hold: Hold) -> None:
    until = _end_of_hold(hold)
    for name in (*hold.trees, *hold.whole_files):
        _mark(folder, name, max(until, _end_of(folder, name)))
    folder.holds.put(hold)
    folder.recount(hold.trees)


def _settle(folder: Folder, trees: Iterable[str], whole_files: Iterable[str]) -> None:
    """Mark these with the ends of the holds that remain on them."""
    for tree in (trees := list(trees)):
        _mark(folder, tree, max(map(_end_of_hold, folder.holds.on_tree(tree)), default=0))
    for name in whole_files:
        users = trees_using(folder.entry_path(name))
        _mark(folder, name, max((_end_of(folder, tree) for tree in users), default=0))
    folder.recount(trees)


def _end_of_hold(hold: Hold) -> float:
    return hold.until or time.time() + 5 * PIN_MARK_SECONDS


def _end_of(folder: Folder, name: str) -> float:
    try:
        return os.stat(folder.entry_path(f"{name}/{MANIFEST}")).st_mtime
    except OSError:
        return 0


def _mark(folder: Folder, name: str, until: float) -> None:
    with suppress(FileNotFoundError):
        os.utime(folder.entry_path(f"{name}/{MANIFEST}"), (until, until))


def _leads_into(folder: Folder, link: str, trees: Iterable[str]) -> bool:
    """False once the user has removed the link, or pointed it elsewhere."""
    target = os.readlink(link) if os.path.islink(link) else ""
    return any(target.startswith(folder.entry_path(f"{tree}/")) for tree in trees)


def check_link(link: Path) -> None:
    """Raise unless a symlink can be put there without destroying anything."""
    if os.path.lexists(link) and not link.is_symlink():
        raise FileExistsError(f"{link} exists and is not a symlink; remove it, or name another")
    nearest = next(filter(os.path.lexists, link.parents))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise PermissionError(f"cannot make a link in {nearest}; name a folder that can be written")


def _point(link: Path, target: Path) -> None:
    check_link(link)
    link.parent.mkdir(parents=True, exist_ok=True)
    draft = link.with_name(f".millpond-{digest(link.name)}")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


def _sync(path: str) -> None:
    with open(path, "rb", buffering=0) as file:
        os.fsync(file.fileno())
