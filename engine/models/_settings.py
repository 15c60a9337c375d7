"""A model's JSON files, read with their types checked."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Self


class Settings:
    """A JSON object. As in transformers, a null is the same as an absent key."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self.source = values, source

    @classmethod
    def parse(cls, data: bytes | None, source: str) -> Self:
        """A file that is absent has no settings."""
        try:
            values = {} if data is None else json.loads(data)
        except (ValueError, RecursionError) as cause:
            raise ValueError(f"{source} is not valid JSON ({cause}); copy it again") from cause
        if not isinstance(values, dict):
            raise ValueError(f"{source} does not hold a JSON object; copy it again")
        return cls(values, source)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def spelling(self, name: str) -> str:
        """The name as the user would find it in the source."""
        return name

    def invalid(self, name: str, expected: str) -> ValueError:
        found = "missing" if self.get(name) is None else f"{self.get(name)!r:.80}"
        return ValueError(
            f"{self.spelling(name)} in {self.source} is {found}; it must be {expected}"
        )

    def unsupported(self, name: str, advice: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.spelling(name)} in {self.source} is {self.get(name)!r:.80}, "
            f"which is not supported; {advice}"
        )

    def count(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise self.invalid(name, f"a whole number, {least} or more")
        if value > most:
            raise self.invalid(name, f"at most {most:,}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.invalid(name, "a number above 0")
        return float(value)

    def switch(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if type(value) is not bool:
            raise self.invalid(name, "true or false")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(name, default)
        if not isinstance(value, str):
            raise self.invalid(name, f"one of {', '.join(choices)}")
        if value not in choices:
            raise self.unsupported(name, f"millpond runs {', '.join(choices)}")
        return value

    def table(self, name: str) -> "Settings":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return Settings(value, f"{name} of {self.source}")

    def sequence(self, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        values = self.get(name, default)
        if not isinstance(values, list) or not set(map(type, values)) <= {kind}:
            raise self.invalid(name, f"a list of {kind.__name__} values")
        return values

    def token_ids(self, name: str) -> list[int]:
        """One id, a list of them or none."""
        value = self.get(name, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(each) is int for each in ids):
            raise self.invalid(name, "a token id or a list of them")
        return ids

    def refuse(self, name: str, advice: str) -> None:
        """Refuses an option that would change the answer, if it is in use."""
        if self.get(name):
            raise self.unsupported(name, advice)
