"""`millpond+s3://` and its kin, for libraries that cannot take `::` in a URL."""

import difflib
import re
from typing import Any, ClassVar

from fsspec.utils import stringify_path

from ...cache._settings import SETTING_NAMES, without_prefix
from .._stores import client_class
from ._filesystem import CachedFileSystem

# Hugging Face datasets passes these along with every compressed file, whatever its store.
_AIOHTTP_OPTIONS = ("requote_redirect_url", "trust_env")


class _Scheme(CachedFileSystem):
    """Options that name a setting go to the cache, and the others to the store.

    They may also be grouped, as in `millpond={...}, s3={...}`.
    """

    store: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.store = cls.__name__.lower()
        cls.protocol = f"millpond+{cls.store}"

    def __init__(self, **options: Any) -> None:
        options.pop("fo", None)
        settings = {
            "asynchronous": options.pop("asynchronous", None),
            **options.pop("millpond", {}),
        }
        store_options = {**options.pop("target_options", {}), **options.pop(self.store, {})}
        for name, value in options.items():
            # A near miss goes to the cache too, which refuses it; a store might ignore it.
            is_ours = name == "config" or difflib.get_close_matches(name, SETTING_NAMES, cutoff=0.9)
            (settings if is_ours else store_options)[name] = value
        if not self.store.startswith("http") and "client_kwargs" in store_options:
            given = store_options.pop("client_kwargs") or {}
            if kept := {name: it for name, it in given.items() if name not in _AIOHTTP_OPTIONS}:
                store_options["client_kwargs"] = kept
        super().__init__(target_protocol=self.store, target_options=store_options, **settings)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(item) for item in path]
        url = without_prefix(str(stringify_path(path)))
        return client_class(cls.store)._strip_protocol(url)

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return client_class(cls.store)._get_kwargs_from_urls(without_prefix(path))

    def unstrip_protocol(self, name: str) -> str:
        return f"millpond+{self._backend.url(self._strip(name))}"


class S3(_Scheme):
    """Reads plain URLs as s3fs does, which takes most of a second to import."""

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return super()._strip_protocol(path)
        return re.sub("^s3a?://", "", without_prefix(str(stringify_path(path)))).rstrip("/")

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        return super()._get_kwargs_from_urls(path) if "?" in path else {}


class Gs(_Scheme): ...


class Gcs(_Scheme): ...


class Az(_Scheme): ...


class Abfs(_Scheme): ...


class Hf(_Scheme): ...


class Http(_Scheme):
    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        """Matches keep our scheme: callers open a whole URL anew, and would miss the cache."""
        found = super().glob(path, maxdepth, **options)
        if isinstance(found, dict):
            return {self.unstrip_protocol(name): info for name, info in found.items()}
        return list(map(self.unstrip_protocol, found))


class Https(Http): ...
