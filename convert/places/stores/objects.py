"""Places in object storage: S3, Google Cloud Storage and Azure."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import obstore

from weightcast.formats.common.errors import DestinationExistsError, OptionError, destination_exists
from weightcast.formats.io.byte_source import ByteSource
from weightcast.places.base import KEPT_SUFFIX, Guard, KeptFolder, KeptSettings, Place, StagedFile, StagedFolder
from weightcast.places.ranges import PIECE_BYTES, RangedSource, collect
from weightcast.places.stores.bucket import Bucket, child_key
from weightcast.places.stores.prefixes import StagedPrefix, remove_folders, visible
from weightcast.places.stores.uploads import StagedObject

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore


class ObjectPlace(Place):
    """A key in a bucket. It is a file if an object has that key, and otherwise a folder if objects lie under it."""

    is_remote = True
    # This tells the hidden prefixes of this place from those of others that are staged under the same key.
    _label = ""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key.strip("/")
        # Places are compared by their paths, so a slash too many must not make the source look like another place.
        self.path = bucket.url_of(key.lstrip("/"))

    @classmethod
    def at(cls, url: str) -> "ObjectPlace":
        scheme, _, rest = url.partition("://")
        name, _, key = rest.partition("/")
        if not name or "@" in name or ":" in name:
            raise OptionError(
                f"a path must have the form {scheme}://bucket/key", "Credentials belong in the environment."
            )
        return cls(Bucket(f"{scheme}://{name}"), key)

    def is_folder(self) -> bool:
        objects = self._objects()
        return bool(objects) and "" not in objects

    def versions(self) -> dict[str, str]:
        return {name: _version(description) for name, description in self._objects().items()}

    def _objects(self) -> "dict[str, ObjectMeta]":
        """The files of this folder, or this file under the name ""."""
        # The object is looked for first, so that reading one does not need permission to list the bucket.
        own = self._bucket.describe(self._key)
        if own and own["size"]:
            return {"": own}
        # An empty object may be the marker of a folder.
        return visible(self._bucket.list_below(self._key, if_permitted=True)) or ({"": own} if own else {})

    def files(self) -> list[str]:
        return sorted(visible(self._bucket.list_below(self._key)))

    def child(self, name: str) -> Place:
        return ObjectPlace(self._bucket, child_key(self._key, name))

    def split(self) -> tuple[Place, str]:
        folder, _, name = self._key.rpartition("/")
        return ObjectPlace(self._bucket, folder), name

    def open(self) -> ByteSource:
        """Every request names the version that is there now, so a replaced object is an error."""
        found, _ = self._bucket.head(self._key)
        version: Any = {"if_match": tag} if (tag := found["e_tag"]) else {"if_unmodified_since": found["last_modified"]}

        def fetch(_: ByteSource, start: int, stop: int) -> memoryview:
            def attempt(store: "ObjectStore") -> memoryview:
                answer = obstore.get(store, self._key, options=version | {"range": (start, stop)})
                return collect(answer.stream(PIECE_BYTES), stop - start)

            return self._bucket.request("read", self._key, attempt)

        return RangedSource(self, found["size"], self._bucket.cache, fetch, _version(found))

    def remove(self) -> None:
        self._bucket.delete([self._key])

    def as_file_set(self, is_member: Callable[[str], bool]) -> Place:
        return ObjectSet(self._bucket, self._key, is_member)

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        if not overwrite and self._bucket.describe(self._key):
            raise destination_exists(self._bucket.url_of(self._key))

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        self._ensure_replaceable(self.files(), guard, overwrite=overwrite)

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        return StagedObject(self._bucket, self._key, overwrite=overwrite)

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        existing = self.files()
        self._ensure_replaceable(existing, guard, overwrite=overwrite)
        return StagedPrefix(self, self._bucket, self._key, guard, label=self._label, replaces=bool(existing))

    def kept_place(self) -> Place:
        return self.child(self._label + KEPT_SUFFIX)

    def kept_bytes(self) -> int:
        kept = self._bucket.list_below(child_key(self._key, self._label + KEPT_SUFFIX))
        return sum(each["size"] for each in kept.values())

    def remove_kept(self) -> bool:
        return remove_folders(self._bucket, self._key, [self._label + KEPT_SUFFIX])

    def keep_folder(self, settings: KeptSettings) -> KeptFolder:
        from weightcast.places.stores.kept import KeptPrefix

        check = partial(self._ensure_replaceable, guard=settings.guard, overwrite=settings.overwrite)
        return KeptPrefix(self, self._bucket, self._key, settings, label=self._label, ensure_replaceable=check)

    def _ensure_replaceable(self, existing: list[str], guard: Guard, *, overwrite: bool) -> None:
        # An object with the folder's own key would be read in its place. An empty one may be the folder's marker.
        if (own := self._bucket.describe(self._key)) and own["size"]:
            raise DestinationExistsError(
                "the destination exists and is not a folder", "Remove it, or choose another name.", path=self.path
            )
        if existing and not overwrite:
            raise DestinationExistsError(
                "a folder in object storage needs an empty prefix",
                "Pass --overwrite to replace what is there, or choose another prefix.",
                path=self.path,
            )
        guard.ensure_replaceable(existing)


class ObjectSet(ObjectPlace):
    """Acts as a folder that holds only the objects beside `key` whose names `is_member` accepts."""

    def __init__(self, bucket: Bucket, key: str, is_member: Callable[[str], bool]) -> None:
        super().__init__(bucket, key.rpartition("/")[0])
        self._named = ObjectPlace(bucket, key)
        self._is_member = is_member
        self._label = "." + key.rpartition("/")[2]
        self.path = self._named.path

    def is_folder(self) -> bool:
        return False

    def files(self) -> list[str]:
        return sorted(filter(self._is_member, self._bucket.list_level(self._key)[0]))

    def versions(self) -> dict[str, str]:
        return {name: self.child(name).versions().get("", "") for name in self.files()}

    def split(self) -> tuple[Place, str]:
        return self._named.split()

    def holds(self, other: Place) -> bool:
        folder, name = other.split()
        return folder.path == self.split()[0].path and self._is_member(name)

    def as_file_set(self, is_member: Callable[[str], bool]) -> Place:
        return self._named.as_file_set(is_member)

    def _ensure_replaceable(self, existing: list[str], guard: Guard, *, overwrite: bool) -> None:
        if existing and guard.holds_model(existing):
            raise DestinationExistsError(
                "the destination exists, and object storage can't replace several files in one step",
                "Choose another name, or delete these files. --overwrite replaces only an upload that never finished.",
                path=self.child(existing[0]).path,
            )
        if existing and not overwrite:
            raise destination_exists(self.child(existing[0]).path)


def _version(description: "ObjectMeta") -> str:
    # Some stores quote the ETag in one kind of answer and not in another.
    tag = (description["e_tag"] or str(description["last_modified"])).strip('"')
    return f"{description['size']}:{tag}"
