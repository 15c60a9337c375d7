"""Turns a pickle into plain values, at a cost in proportion to its size."""

from collections.abc import Iterable, Mapping
from typing import IO, Any

from ...._validation import DamageError, expect, require
from ..._layout import MAX_DEPTH, Placeholder, is_tensor_recipe
from ._allowlist import FUNCTIONS, MAPPINGS, SETS, STATEFUL, NotRebuiltError, Storage
from ._opcodes import PERSISTENT, Recipe, replay

# A pickle can use one value many times over, so a few bytes can stand for a huge structure.
_EXPANSION = 64
_FREE_WEIGHT = 2**22
_MAX_KEY_WEIGHT = 2**12
_RECONSTRUCTORS = ("copy_reg._reconstructor", "copyreg._reconstructor")

_Built = tuple[Any, int, int]  # the value; its size with shared parts written out; its depth
_CIRCULAR: _Built = Placeholder("<circular reference>"), 1, 0


class Unpickled:
    """The next pickle in a file: `value`, which has no cycles, and the `storages` it refers to.

    `known` has the objects that it may refer to by number, as in PyTorch's tar format.
    """

    def __init__(self, file: IO[bytes], known: Mapping[str, object] | None = None) -> None:
        self._known = known
        start = file.tell()
        described = replay(file)
        self.max_weight = _FREE_WEIGHT + _EXPANSION * (file.tell() - start)
        self.storages: dict[str, Storage] = {}
        self._built: dict[int, _Built] = {}
        self._work = 0
        self.value = self._build(described, 0)[0]
        self._built.clear()

    def _build(self, node: Any, depth: int) -> _Built:
        kind = type(node)
        if kind is str or kind is bytes:
            return node, 1 + len(node), 0
        if kind is not Recipe and kind is not tuple and kind is not list:
            return node, 1 + (node.bit_length() // 8 if kind is int else 0), 0
        built = self._built.get(id(node))
        if depth + (built[2] if built else 0) > MAX_DEPTH:
            raise DamageError(f"its values are nested more than {MAX_DEPTH} deep")
        if built is None:
            self._built[id(node)] = _CIRCULAR
            if kind is Recipe:
                built = self._build_recipe(node, depth)
            else:
                items, weight, height = self._build_all(node, depth)
                built = items if kind is list else tuple(items), weight, height
            self._check_weight(built[1])
            self._built[id(node)] = built
        return built

    def _build_all(self, nodes: Iterable[Any], depth: int) -> tuple[list[Any], int, int]:
        values, weight, height = [], 1, 0
        for node in nodes:
            if type(node) is int and -(2**63) <= node < 2**63:  # most nodes are sizes and strides
                values.append(node)
                weight += 1
                continue
            value, its_weight, its_height = self._build(node, depth + 1)
            values.append(value)
            weight += its_weight
            if its_height > height:
                height = its_height
        return values, weight, height + 1

    def _build_recipe(self, recipe: Recipe, depth: int) -> _Built:
        name = recipe.name
        if recipe.args is None:
            return Placeholder(name), 1, 0
        if name in MAPPINGS:
            if not recipe.args and not recipe.pairs:  # as every tensor's hooks are
                return {}, 1, 1
            return self._build_mapping(_initial_pairs(recipe) + recipe.pairs, depth)
        if name in SETS:
            initial = expect(recipe.args[0], list | tuple, "a set") if recipe.args else ()
            members = [*initial, *recipe.items]
            mapping, weight, height = self._build_mapping(
                [part for member in members for part in (member, None)], depth
            )
            return frozenset(mapping), weight, height
        args, args_weight, args_height = self._build(recipe.args, depth)
        if recipe.pairs:
            state, weight, height = self._build_mapping(recipe.pairs, depth)
        else:
            state, weight, height = self._build(recipe.items or recipe.state, depth + 1)
        weight, height = weight + args_weight, max(height, args_height) + 1
        if name == PERSISTENT and self._known is not None and args:
            key = args[0]  # or a class, with its source text
            if isinstance(key, tuple) and key:
                return key[0], weight, height
            return require(self._known, expect(key, str, "an object's number")), weight, height
        if name in _RECONSTRUCTORS and _is_plain_object(args):
            name, args = args[0].name, ()  # how protocols 0 and 1 make an object of a class
        if name in FUNCTIONS or name in STATEFUL:
            self._charge(weight)
            try:
                value = STATEFUL[name](state, args) if name in STATEFUL else FUNCTIONS[name](args)
            except NotRebuiltError:
                pass
            else:
                if isinstance(value, Storage):
                    self.storages.setdefault(value.key, value)
                return value, weight, height
        if is_tensor_recipe(name):  # its parts would pass for tensors of their own
            return Placeholder(name), 1, 0
        return Placeholder(name, args=args, state=state), 1, height

    def _build_mapping(self, pairs: list[Any], depth: int) -> _Built:
        if len(pairs) % 2:
            raise DamageError("a key has no value")
        mapping, weight, height = {}, 1, 0
        for key_node, value_node in zip(pairs[::2], pairs[1::2], strict=True):
            key, key_weight, key_height = self._build(key_node, depth + 1)
            if key_weight > _MAX_KEY_WEIGHT:
                raise DamageError(f"a key is longer than {_MAX_KEY_WEIGHT:,} characters")
            if type(key) is not str:
                key = _usable_key(key)
            mapping[key], value_weight, value_height = self._build(value_node, depth + 1)
            self._charge(key_weight + 1)
            weight, height = (
                weight + key_weight + value_weight,
                max(height, key_height, value_height),
            )
        return mapping, weight, height + 1

    def _charge(self, work: int) -> None:
        self._work += work
        self._check_weight(self._work)

    def _check_weight(self, weight: int) -> None:
        if weight > self.max_weight:
            raise DamageError(f"its pickle expands to more than {_EXPANSION} times its size")


def _is_plain_object(args: tuple[Any, ...]) -> bool:
    return len(args) == 3 and isinstance(args[0], Placeholder) and args[2] is None


def _usable_key(key: object) -> object:
    try:
        _, text = hash(key), str(key)  # it may become part of a tensor's name
    except (TypeError, ValueError) as cause:
        raise DamageError(f"a key cannot be used ({cause})") from cause
    # Large integers can be chosen so that all their hashes collide.
    return text if isinstance(key, int) and key.bit_length() > 64 else key


def _initial_pairs(recipe: Recipe) -> list[Any]:
    """What a Counter, or Python 2's OrderedDict, passes to its constructor."""
    match recipe.args:
        case (Recipe() as mapping,) if recipe.name == "collections.Counter":
            return mapping.pairs
        case (list() as pairs,):
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                raise DamageError("a mapping is made from something other than pairs")
            return [part for pair in pairs for part in pair]
    return []
