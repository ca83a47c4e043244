"""S3, Google Cloud Storage and Azure through obstore, which takes credentials from the environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import from_url

from weightcast.formats.common.errors import (
    DamagedError,
    DestinationExistsError,
    Error,
    FileAccessError,
    MissingFileError,
    OptionError,
    destination_exists,
)
from weightcast.formats.io.byte_source import CHANGED
from weightcast.places.base import Guard, Place, StagedFile, StagedFolder
from weightcast.places.ranges import RangeCache, RangedSource
from weightcast.places.redaction import redacted

# obstore retries server errors, time-outs and dropped connections, with growing pauses.
_RETRIES: Any = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {"max_backoff": timedelta(seconds=4)},
}
# A slow part must not fail for its size, but a stalled one must.
_TIMEOUTS: Any = {"timeout": timedelta(minutes=10), "read_timeout": timedelta(seconds=30)}
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")


@contextmanager
def requesting(action: str, path: str) -> Iterator[None]:
    """Turn obstore's errors into ours. They are not chained, since their text may hold credentials."""
    try:
        yield
    except Error:
        raise
    except (FileNotFoundError, exceptions.NotFoundError):
        raise MissingFileError(f"can't {action}: no such object or bucket", "Check the path.", path=path) from None
    except exceptions.AlreadyExistsError:
        raise destination_exists(path) from None
    except exceptions.PreconditionError:
        raise DamagedError(*CHANGED, path=path) from None
    except (exceptions.BaseError, OSError, ValueError) as error:
        remedy = "Check the path, the endpoint and the credentials in the environment, then try again."
        raise FileAccessError(f"can't {action}: {redacted(error)}", remedy, path=path) from None


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url
        self.cache = RangeCache()
        # An endpoint that the user has spelled with http:// needs no second permission.
        is_plain = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINT_VARIABLES)
        options = _TIMEOUTS | ({"allow_http": True} if is_plain else {})
        with requesting("reach the store", url):
            self.store: Any = from_url(url, client_options=options, retry_config=_RETRIES)


class ObjectPlace(Place):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket = bucket
        self.key = key.strip("/")
        self.path = f"{bucket.url}/{key}"

    @classmethod
    def at(cls, url: str) -> "ObjectPlace":
        scheme, _, rest = url.partition("://")
        name, _, key = rest.partition("/")
        if not name or "@" in name or ":" in name:
            raise OptionError(
                f"a path must have the form {scheme}://bucket/key", "Credentials belong in the environment."
            )
        return cls(Bucket(f"{scheme}://{name}"), key)

    def head(self) -> Any:
        """The object's description, or None if there is none."""
        try:
            with requesting("open", self.path):
                return obstore.head(self.bucket.store, self.key) if self.key else None
        except MissingFileError:
            return None

    def is_folder(self) -> bool:
        # The object comes first: reading one needs no right to list the bucket.
        return self.head() is None and next(self._below(), None) is not None

    def versions(self) -> dict[str, str]:
        found = self.head()
        return {"": _version(found)} if found else {name: _version(each) for name, each in self._below()}

    def files(self) -> list[str]:
        return sorted(name for name, _ in self._below())

    def _below(self) -> Iterator[tuple[str, Any]]:
        prefix = self.key + "/" if self.key else ""
        with requesting("list", self.path):
            found = [each for page in obstore.list(self.bucket.store, self.key or None) for each in page]
        # Consoles mark a folder with an empty object of its name.
        folders = {each["path"].rpartition("/")[0] for each in found}
        for each in found:
            if each["path"].startswith(prefix) and (each["size"] or each["path"] not in folders):
                yield each["path"].removeprefix(prefix), each

    def child(self, name: str) -> "ObjectPlace":
        return ObjectPlace(self.bucket, f"{self.key}/{name}".lstrip("/"))

    def split(self) -> tuple[Place, str]:
        folder, _, name = self.key.rpartition("/")
        return ObjectPlace(self.bucket, folder), name

    def open(self) -> "_ObjectSource":
        with requesting("open", self.path):
            return _ObjectSource(self, obstore.head(self.bucket.store, self.key))

    def check_file_destination(self, size: int, *, overwrite: bool) -> None:
        if not overwrite and self.head():
            raise destination_exists(self.path)

    def check_folder_destination(self, size: int, guard: Guard, *, overwrite: bool) -> None:
        """Objects can't be replaced together, so only the remains of an unfinished upload may be."""
        present = self.files()
        if present and (not overwrite or guard.holds_model(present)):
            raise DestinationExistsError(
                "a folder in object storage needs an empty prefix",
                "Choose a new prefix, or empty this one. --overwrite replaces only an upload that never finished.",
                path=self.path,
            )
        guard.ensure_replaceable(present)

    def stage_file(self, *, overwrite: bool, fsync: bool) -> StagedFile:
        from weightcast.places.uploads import StagedObject

        return StagedObject(self, overwrite=overwrite)

    def stage_folder(self, guard: Guard, *, overwrite: bool, fsync: bool) -> StagedFolder:
        from weightcast.places.uploads import StagedPrefix

        self.check_folder_destination(0, guard, overwrite=overwrite)
        for name in self.files() if overwrite else ():
            self.child(name).delete()
        return StagedPrefix(self)

    def delete(self) -> None:
        with requesting("delete", self.path):
            obstore.delete(self.bucket.store, self.key)


def _version(description: Any) -> str:
    return f"{description['size']}:{(description['e_tag'] or str(description['last_modified'])).strip(chr(34))}"


class _ObjectSource(RangedSource):
    def __init__(self, place: ObjectPlace, description: Any) -> None:
        super().__init__(place, description["size"], place.bucket.cache)
        self._store, self._key = place.bucket.store, place.key
        tag = description["e_tag"]
        self._same_version: Any = {"if_match": tag} if tag else {"if_unmodified_since": description["last_modified"]}

    def fetch(self, start: int, stop: int) -> memoryview:
        with requesting("read", self.path):
            options = self._same_version | {"range": (start, stop)}
            return memoryview(obstore.get(self._store, self._key, options=options).bytes())
