"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

# A structure is LEAF, None, or (container type, dict keys, child structures). For an unpacked
# parallel tensor, its `assemble` stands for the type.
Structure = Hashable
LEAF = "*"


class Packed:
    """What marks a parallel tensor, for the modules that it is built on."""

    __slots__ = ()
    parts: tuple[Any, ...]
    assemble: Any  # makes another on the same device, from its parts
    run_on_members: Any


def flatten(tree: Any, *, unpack: bool = False) -> tuple[list[Any], Structure]:
    """The leaves in order, and what `unflatten` needs. None is a position with no leaf.

    With `unpack`, the leaves of a parallel tensor are its components.
    """
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves, unpack)


def _describe(tree: Any, leaves: list[Any], unpack: bool) -> Structure:
    if isinstance(tree, (list, tuple)):
        return type(tree), None, tuple([_describe(x, leaves, unpack) for x in tree])
    if isinstance(tree, Mapping):
        return dict, tuple(tree), tuple([_describe(x, leaves, unpack) for x in tree.values()])
    if unpack and isinstance(tree, Packed):
        return tree.assemble, None, tuple([_describe(x, leaves, unpack) for x in tree.parts])
    if tree is None:
        return None
    leaves.append(tree)
    return LEAF


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return next(iter(leaves)) if structure is LEAF else _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None or structure is LEAF:
        return None if structure is None else next(leaves)
    kind, keys, children = structure
    items = [_build(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def flatten_like(structure: Structure, tree: Any, what: str) -> list[tuple[str, Any]]:
    """(path, value) for each leaf position of `structure`, looked up in `tree`.

    Dicts may list their keys in any order, and lists may stand for tuples.
    """
    found: list[tuple[str, Any]] = []

    def visit(part: Any, value: Any, path: str) -> None:
        if part is LEAF:
            found.append((path, value))
        elif part is not None:
            kind, keys, children = part
            if not isinstance(kind, type):
                value = _parts_of(value, kind, len(children), path)
            if keys is None:
                fits = isinstance(value, list | tuple) and len(value) == len(children)
            else:
                fits = isinstance(value, Mapping) and set(value) == set(keys)
            if not fits:
                wanted = f"{len(children)} items" if keys is None else f"the keys {list(keys)}"
                raise ValueError(f"{path} should have {wanted}")
            for key, child in zip(keys or range(len(children)), children, strict=True):
                visit(child, value[key], f"{path}[{key!r}]")

    visit(structure, tree, what)
    return found


def _parts_of(value: Any, assemble: Any, count: int, path: str) -> tuple[Any, ...]:
    if value is None:
        return (None,) * count
    if not isinstance(value, Packed) or value.assemble != assemble:
        raise ValueError(f"{path} should be a tensor on {assemble.__self__}")
    return value.parts


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` of the corresponding leaves of nested lists, tuples and dicts, nested alike."""
    leaves, structure = flatten(tree)
    columns = [
        [value for _, value in flatten_like(structure, other, f"tree {number}")]
        for number, other in enumerate(others, 2)
    ]
    return unflatten(structure, [function(*row) for row in zip(leaves, *columns, strict=True)])
