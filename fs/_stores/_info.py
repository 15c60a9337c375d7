"""What is kept of a store's answer about one path.

`info()` dicts can hold signed URLs and users' metadata, so only known plain fields are kept.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

_KEPT_FIELDS = frozenset(
    """
    type size ETag LastModified StorageClass VersionId ContentType Last-Modified mimetype
    Content-MD5 Digest generation metageneration etag md5Hash crc32c updated timeCreated
    contentType storageClass last_modified creation_time version_id e_tag blob_id tree_id xet_hash
    lfs mtime ctime created modify modified mode uid gid ino nlink islink CRC sha
    """.split()  # noqa: SIM905
)


class ObjectInfo(NamedTuple):
    version: str | None  # None where the store offers nothing to tell versions apart
    fields: dict[str, Any]  # JSON values; a datetime is {"datetime": ISO text}

    @classmethod
    def of(cls, info: Mapping[str, Any], version: str | None) -> "ObjectInfo":
        fields = {"size": None, "type": "file"}
        for name in _KEPT_FIELDS.intersection(info):
            value = info[name]
            if isinstance(value, datetime):
                fields[name] = {"datetime": value.isoformat()}
            elif name == "lfs" and value:
                fields[name] = {"sha256": value["sha256"], "size": value["size"]}
            elif value is None or isinstance(value, str | int | float):
                fields[name] = value
        if fields["size"] is not None:
            fields["size"] = int(fields["size"])
        return cls(version, dict(sorted(fields.items())))

    @property
    def size(self) -> int | None:
        return self.fields["size"]

    @property
    def is_file(self) -> bool:
        return self.fields["type"] != "directory"

    @property
    def token(self) -> str | None:
        """Equal for two answers exactly when nothing changed between them."""
        if not self.is_file:
            return "directory"
        return self.version and f"{self.version}:{self.size}"

    def info(self, name: str) -> dict[str, Any]:
        info: dict[str, Any] = {"name": name}
        for field, value in self.fields.items():
            if isinstance(value, dict):
                value = (
                    datetime.fromisoformat(value["datetime"]) if "datetime" in value else {**value}
                )
            info[field] = value
        return info


class FolderPath(str):
    """A path whose URL ended in a slash. Where a key and a folder share it, it means the folder."""


FOLDER = ObjectInfo(None, {"size": 0, "type": "directory"})
