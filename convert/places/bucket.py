"""Requests to one bucket of S3, Google Cloud Storage or Azure, through obstore.

obstore takes credentials from the environment, and retries server errors, time-outs and dropped connections.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import obstore
from obstore import exceptions
from obstore.store import from_url

from weightcast.formats.common.errors import (
    DamagedError,
    Error,
    FileAccessError,
    MissingFileError,
    destination_exists,
)
from weightcast.formats.io.byte_source import CHANGED
from weightcast.places.ranges import RangeCache
from weightcast.places.redaction import redacted

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

_RETRIES: Any = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {"max_backoff": timedelta(seconds=4)},
}
# A large part may take minutes on a slow line, but a request that receives nothing for half a minute has stalled.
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
    """One bucket's client and read cache, shared by the places and uploads inside it."""

    def __init__(self, url: str, store: "ObjectStore") -> None:
        self.url = url
        self.store = store
        self.cache = RangeCache()

    @classmethod
    def connect(cls, url: str) -> Self:
        # obstore refuses plain HTTP by default. A user who has set an http:// endpoint has already chosen it.
        uses_http = any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINT_VARIABLES)
        options = _TIMEOUTS | ({"allow_http": True} if uses_http else {})
        with requesting("reach the store", url):
            return cls(url, from_url(url, client_options=options, retry_config=_RETRIES))

    def url_of(self, key: str) -> str:
        return f"{self.url}/{key}"

    def describe(self, key: str) -> "ObjectMeta | None":
        """The object's size and version, or None if there is no such object."""
        try:
            with requesting("open", self.url_of(key)):
                return obstore.head(self.store, key) if key else None
        except MissingFileError:
            return None

    def list_below(self, key: str) -> "dict[str, ObjectMeta]":
        """Every object under the prefix, by its name relative to that prefix."""
        prefix = key + "/" if key else ""
        with requesting("list", self.url_of(key)):
            found = [each for page in obstore.list(self.store, key or None) for each in page]
        # Web consoles mark a folder with an empty object of the folder's name. Those markers are left out.
        folders = {each["path"].rpartition("/")[0] for each in found}
        return {
            each["path"].removeprefix(prefix): each
            for each in found
            if each["path"].startswith(prefix) and (each["size"] or each["path"] not in folders)
        }

    def ensure_absent(self, key: str) -> None:
        if self.describe(key):
            raise destination_exists(self.url_of(key))

    def delete(self, key: str) -> None:
        with requesting("delete", self.url_of(key)):
            obstore.delete(self.store, key)


def child_key(key: str, name: str) -> str:
    return f"{key}/{name}".lstrip("/")
