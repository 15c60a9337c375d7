"""The config: its values, where they come from, its files and its prefix tables."""

from ._config import (
    MAX_BLOCK_SIZE,
    PLAIN_NAMES,
    SETTING_NAMES,
    CacheConfig,
    ConfigLike,
    DefaultCap,
    explain_config,
    for_listing,
    for_long_work,
    merge,
    override,
    patience_of,
    resolve_config,
)
from ._files import replace_file, update_settings, write_starter
from ._prefixes import covers, prefix_for
from ._sources import FILE_NAME, fsspec_options, read_file
from ._spellings import main_scheme, spellings_of, without_prefix

__all__ = [
    "FILE_NAME",
    "MAX_BLOCK_SIZE",
    "PLAIN_NAMES",
    "SETTING_NAMES",
    "CacheConfig",
    "ConfigLike",
    "DefaultCap",
    "covers",
    "explain_config",
    "for_listing",
    "for_long_work",
    "fsspec_options",
    "main_scheme",
    "merge",
    "override",
    "patience_of",
    "prefix_for",
    "read_file",
    "replace_file",
    "resolve_config",
    "spellings_of",
    "update_settings",
    "without_prefix",
    "write_starter",
]
