"""A pickle's opcodes, replayed into a description of its objects. Nothing is imported or called."""

import pickletools
from typing import IO, Any

from ...._validation import DamageError, raised_by_library

PERSISTENT = "<persistent id>"

_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING
    BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8
    NONE""".split()  # noqa: SIM905
)
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_OPERAND_COUNTS = {
    **dict.fromkeys(("MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT", "TUPLE1", "BINPERSID"), 1),
    **dict.fromkeys(("DUP", "OBJ", "STOP"), 1),
    **dict.fromkeys(("TUPLE2", "REDUCE", "NEWOBJ", "BUILD", "APPEND", "STACK_GLOBAL"), 2),
    **dict.fromkeys(("TUPLE3", "SETITEM", "NEWOBJ_EX"), 3),
}
_NEVER_MADE = "its pickle uses a value that it never made"


class Recipe:
    """How the pickle would have made one object. `args` is None for a bare class or function."""

    __slots__ = ("args", "items", "name", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.items: list[Any] = []  # appended or added
        self.pairs: list[Any] = []  # keys and values in turn, unhashed: hashing can be made slow
        self.state: Any = None


def replay(file: IO[bytes]) -> Any:
    """The next pickle in the file, as literals, lists, tuples and recipes. It may hold cycles."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(file):
            machine.step(opcode.name, argument)
    except ValueError as cause:
        if not raised_by_library(cause):
            raise
        raise DamageError(str(cause)) from cause
    return machine.stack.pop()


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _LITERALS:
            stack.append(bytes(argument) if opcode == "BYTEARRAY8" else argument)
            return
        if len(stack) < _OPERAND_COUNTS.get(opcode, 0):
            raise DamageError(_NEVER_MADE)
        match opcode:
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT" | "PUT" if 0 <= argument < 2**32:
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                if argument not in self._memo:
                    raise DamageError(_NEVER_MADE)
                stack.append(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(stack)
                self.stack = []
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(_TUPLE_SIZES[opcode])][::-1]))
            case "TUPLE" | "LIST":
                self._close_mark().append(tuple(stack) if opcode == "TUPLE" else stack)
            case "REDUCE" | "NEWOBJ":
                args = stack.pop()
                stack.append(_call(stack.pop(), args))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append(Recipe("builtins.dict", ()))
            case "SETITEMS":
                _recipe(self._below_mark()).pairs += stack
            case "SETITEM":
                value, key = stack.pop(), stack.pop()
                _recipe(stack[-1]).pairs += (key, value)
            case "BUILD":
                state = stack.pop()
                _recipe(stack[-1]).state = state
            case "BINPERSID":
                stack.append(Recipe(PERSISTENT, (stack.pop(),)))
            case _:
                self._rare_step(opcode, argument)

    def _rare_step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PERSID":
                stack.append(Recipe(PERSISTENT, (argument,)))
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND":
                item = stack.pop()
                _items(stack[-1]).append(item)
            case "APPENDS" | "ADDITEMS":
                _items(self._below_mark()).extend(stack)
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                name = stack.pop()
                stack.append(_global(stack.pop(), name))
            case "NEWOBJ_EX":
                _, args = stack.pop(), stack.pop()
                stack.append(_call(stack.pop(), args))
            case "INST":
                self._close_mark().append(_call(_global(*argument.split(" ", 1)), tuple(stack)))
            case "OBJ":
                self._close_mark().append(_call(stack[0], tuple(stack[1:])))
            case "DICT":
                self._close_mark().append(Recipe("builtins.dict", ()))
                self.stack[-1].pairs += stack
            case "EMPTY_SET":
                stack.append(Recipe("builtins.set", ()))
            case "FROZENSET":
                self._close_mark().append(Recipe("builtins.frozenset", (stack,)))
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._close_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise DamageError(f"its pickle has a {opcode} opcode that no checkpoint uses")

    def _close_mark(self) -> list[Any]:
        """Return to the stack below the last mark."""
        if not self._outer_stacks:
            raise DamageError(_NEVER_MADE)
        self.stack = self._outer_stacks.pop()
        return self.stack

    def _below_mark(self) -> object:
        """Close the last mark, and give the container that its values are for."""
        if not self._close_mark():
            raise DamageError(_NEVER_MADE)
        return self.stack[-1]


def _global(module: object, name: object) -> Recipe:
    if not isinstance(module, str) or not isinstance(name, str) or len(module) + len(name) > 1000:
        raise DamageError("its pickle names a class with something other than a short text")
    return Recipe(f"{'builtins' if module == '__builtin__' else module}.{name}")


def _call(callee: object, args: object) -> Recipe:
    if not isinstance(args, tuple):
        raise DamageError("its pickle has a call whose arguments are not a tuple")
    # Calling what a call returned is not a call of the named function, so it is never allowed.
    recipe = _recipe(callee)
    return Recipe(recipe.name if recipe.args is None else "<result of a call>", args)


def _recipe(value: object) -> Recipe:
    if not isinstance(value, Recipe):
        raise DamageError(f"its pickle treats a plain {type(value).__name__} as an object")
    return value


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else _recipe(value).items
