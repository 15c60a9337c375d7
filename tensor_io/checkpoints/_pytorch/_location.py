"""What the reader and the writer share: the folder, which `checkpoint_id` may change."""

import os
from collections.abc import Mapping
from typing import Any

from ....cache._settings import ConfigLike
from ....fs._access import open_store_to_write


class Located:
    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
        **settings: object,
    ) -> None:
        # Ranks with separate caches must agree on the version, so each asks the store.
        self._options: dict[str, Any] = {"max_staleness": 0, **settings}
        self._options |= {"config": config, "storage_options": storage_options}
        self._store, self._folder = open_store_to_write(url, **self._options)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._store, self._folder = open_store_to_write(checkpoint_id, **self._options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True
