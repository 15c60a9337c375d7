"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

# A structure is _LEAF, None, or (container type, dict keys, child structures).
Structure = Hashable
_LEAF = "*"


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and what `unflatten` needs. None is a position with no leaf."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves)


def _describe(tree: Any, leaves: list[Any]) -> Structure:
    if isinstance(tree, list | tuple):
        return type(tree), None, tuple([_describe(child, leaves) for child in tree])
    if isinstance(tree, Mapping):
        return dict, tuple(tree), tuple([_describe(child, leaves) for child in tree.values()])
    if tree is None:
        return None
    leaves.append(tree)
    return _LEAF


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None or structure is _LEAF:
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
        if part is _LEAF:
            found.append((path, value))
        elif part is not None:
            _, keys, children = part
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


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` of the corresponding leaves of nested lists, tuples and dicts, nested alike."""
    leaves, structure = flatten(tree)
    columns = [
        [value for _, value in flatten_like(structure, other, f"tree {number}")]
        for number, other in enumerate(others, 2)
    ]
    return unflatten(structure, [function(*row) for row in zip(leaves, *columns, strict=True)])
