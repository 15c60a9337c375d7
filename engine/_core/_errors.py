"""The engine's exceptions. Each subclasses the built-in that callers already catch."""


class DTypeError(TypeError, ValueError):
    """An op was given an element type that it does not take."""


class NotFoundError(KeyError):
    """No op, gradient, tensor or function has that name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the sentence in quotes
