"""Object storage through obstore: Amazon's and those like it, Google's and Azure's."""

from __future__ import annotations

import io
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import obstore
import obstore.exceptions
import obstore.store
import pyarrow.fs

from slaterank.errors import ConfigError

SMALL_BYTES = 16 << 20  # an object up to this size is read by one request
_READ_BYTES = 1 << 20  # of a larger one, at least
_PART_BYTES = 8 << 20  # of an upload, at least
_MOST_PARTS = 9_000  # S3 takes 10,000
_RETRIES: Any = {"max_retries": 5, "retry_timeout": timedelta(seconds=60)}
_SMALL_SECONDS = 20  # for one request, with its body
_LARGE_SECONDS = 600
# botocore renews a credential only in its last 10 to 15 minutes, and obstore asks again 5 minutes before this ends.
_CREDENTIAL_LIFE = timedelta(minutes=10)


class ObjectInfo(NamedTuple):
    size: int
    written: int  # nanoseconds since 1970

    @classmethod
    def of(cls, listed: Any) -> ObjectInfo:
        return cls(listed["size"], round(1000 * listed["last_modified"].timestamp()) * 10**6)


Listing = dict[str, dict[str, ObjectInfo | None]]  # each folder's entries, with None for a folder among them


@dataclass(frozen=True, order=True)
class ObjectPath:
    """An object or a prefix, with the part of `pathlib.Path`'s interface that the package uses."""

    bucket: str  # with its scheme, as in s3://shop
    key: str

    # What a listing has told of it already, so that it need not be asked again.
    known: ObjectInfo | None = field(default=None, compare=False, repr=False)
    listing: Listing | None = field(default=None, compare=False, repr=False)
    copy: Path | None = field(default=None, compare=False, repr=False)  # on this machine

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> ObjectPath:
        known = self.listing.get(self.key, {}).get(name) if self.listing else None
        return ObjectPath(self.bucket, f"{self.key}/{name}".lstrip("/"), known, None if known else self.listing)

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(str(self).partition("://")[2].split("/"))

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> ObjectPath:
        return ObjectPath(self.bucket, self.key.rpartition("/")[0])

    def with_name(self, name: str) -> ObjectPath:
        return self.parent / name

    def absolute(self) -> ObjectPath:
        return self

    resolve = absolute

    def info(self) -> ObjectInfo:
        with self.store() as store:
            return self.known or ObjectInfo.of(obstore.head(store, self.key))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        if self.listing is not None or not self.key:
            return False
        with suppress(FileNotFoundError):
            return bool(self.info())
        return False

    def is_dir(self) -> bool:
        if self.listing is not None or self.known:
            return self.key in (self.listing or ())
        with self.store() as store:
            return not self.key or bool(next(iter(obstore.list(store, self.key, chunk_size=1)), None))

    def listed(self) -> ObjectPath:
        """This folder, with all that lies below it known from one listing."""
        listing: Listing = defaultdict(dict)
        with self.store() as store:
            for entry in obstore.list(store, self.key).collect():
                folder, _, name = entry["path"].rpartition("/")
                if not _marks_a_folder(entry):
                    listing[folder].setdefault(name, ObjectInfo.of(entry))
                while len(folder) > len(self.key):
                    folder, _, name = folder.rpartition("/")
                    listing[folder][name] = None
        return replace(self, listing=dict(listing))

    def iterdir(self) -> Iterator[ObjectPath]:
        if self.listing is not None:
            return (self / name for name in self.listing.get(self.key, {}))
        with self.store() as store:
            found = obstore.list_with_delimiter(store, self.key)
        folders = [ObjectPath(self.bucket, key) for key in found["common_prefixes"]]
        files = [entry for entry in found["objects"] if not _marks_a_folder(entry)]
        return iter(folders + [ObjectPath(self.bucket, entry["path"], ObjectInfo.of(entry)) for entry in files])

    def open(self, mode: str = "rb") -> IO[bytes]:
        """For reading only. Writes go through `io.atomic`."""
        if self.copy:
            return self.copy.open("rb")
        size = self.info().size
        if size <= SMALL_BYTES:
            return io.BytesIO(self.read_bytes())
        return io.BufferedReader(_Ranges(self, size), _READ_BYTES)

    def read_bytes(self) -> bytes:
        """An object counts as small until its header says otherwise, so that a stalled read ends soon."""
        if not self.known or self.known.size <= SMALL_BYTES:
            with self.store() as store:
                found = obstore.get(store, self.key)
                if found.meta["size"] <= SMALL_BYTES:
                    return bytes(found.bytes())
        with self.store(is_large=True) as store:
            return bytes(obstore.get(store, self.key).bytes())

    def tag(self) -> str:
        """It changes with every write, also within one second."""
        with self.store() as store:
            return str(obstore.head(store, self.key)["e_tag"])

    def read_tagged(self) -> tuple[bytes, Any]:
        """A small object, and its revision for `write_if`."""
        with self.store() as store:
            found = obstore.get(store, self.key)
            revision = {key: value for key, value in found.meta.items() if key in ("e_tag", "version") and value}
            return bytes(found.bytes()), revision

    def write_if(self, data: bytes, revision: Any) -> bool:
        """Only if the object still has that revision or, for None, does not exist.

        A refusal may answer obstore's retry of a write that did land, so the object is read back.
        """
        refusals = (obstore.exceptions.PreconditionError, obstore.exceptions.AlreadyExistsError)
        with self.store() as store, suppress(*refusals):
            obstore.put(store, self.key, data, mode=revision or "create")
            return True
        with suppress(FileNotFoundError):
            return self.read_tagged()[0] == data
        return False

    def upload(self, local: Path) -> None:
        """A large file goes in parts, which appear together or are discarded."""
        part_bytes = max(_PART_BYTES, local.stat().st_size // _MOST_PARTS)
        with self.store(is_large=local.stat().st_size > _PART_BYTES) as store:
            obstore.put(store, self.key, local, chunk_size=part_bytes, max_concurrency=4)

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError), self.store() as store:
            obstore.delete(store, self.key)

    def remove_tree(self) -> None:
        with self.store() as store:
            if keys := [entry["path"] for entry in obstore.list(store, self.key).collect()]:
                obstore.delete(store, keys)

    def options(self) -> dict[str, str]:
        """Those that the stores' libraries do not take from the environment by themselves."""
        if not self.bucket.startswith("s3"):
            return {}
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        endpoint = endpoint or (_profile_endpoint(os.environ.get("AWS_PROFILE")) if _has_aws_profile() else None)
        if endpoint:
            return {"endpoint": endpoint if "://" in endpoint else f"https://{endpoint}"}
        return _region_of(self.bucket)

    @contextmanager
    def store(self, is_large: bool = False) -> Iterator[Any]:
        """Its errors become the system's, as a local file's are."""
        try:
            yield _connect(self.bucket, tuple(self.options().items()), is_large, os.getpid())
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such object", str(self)) from None
        except (obstore.exceptions.BaseError, ValueError) as error:
            raise OSError(0, str(error).partition("\n")[0], str(self)) from None


class _Ranges(io.RawIOBase):
    """A large object as a file. obstore's own reader is not one that PyArrow accepts."""

    def __init__(self, path: ObjectPath, size: int) -> None:
        self._path = path
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._at)
        if length <= 0:
            return 0
        with self._path.store(is_large=True) as store:
            buffer[:length] = obstore.get_range(store, self._path.key, start=self._at, length=length)
        self._at += length
        return length


def _marks_a_folder(entry: Any) -> bool:
    """Some tools write an empty `name/`, and obstore lists it without the slash."""
    return not entry["size"] and not PurePosixPath(entry["path"]).suffix and "/_" not in f"/{entry['path']}"


@cache
def _region_of(bucket: str) -> dict[str, str]:
    """Each bucket has its own. If it cannot be asked, the environment's stands."""
    with suppress(OSError, ValueError):
        return {"region": pyarrow.fs.resolve_s3_region(bucket.partition("://")[2])}
    return {}


@cache
def _connect(bucket: str, options: tuple[tuple[str, str], ...], is_large: bool, _process: int) -> Any:
    settings: dict[str, Any] = dict(options)
    client: Any = {"timeout": timedelta(seconds=_LARGE_SECONDS if is_large else _SMALL_SECONDS)}
    if settings.get("endpoint", "").startswith("http://"):
        client["allow_http"] = True
    if bucket.startswith("s3") and _has_aws_profile():
        settings["credential_provider"] = _profile_credentials()
    if bucket.startswith("gs") and _has_federated_google_credentials():
        settings["credential_provider"] = _google_credentials()
    return obstore.store.from_url(bucket, client_options=client, retry_config=_RETRIES, **settings)


def _has_aws_profile() -> bool:
    """obstore reads keys from the environment and from the machine's role, but not from AWS's own files."""
    credentials = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser()
    config = Path(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")).expanduser()
    return "AWS_ACCESS_KEY_ID" not in os.environ and (credentials.is_file() or config.is_file())


def _profile_credentials() -> Any:
    try:
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise ConfigError("Credentials from an AWS profile need boto3: pip install boto3") from None
    return Boto3CredentialProvider(ttl=_CREDENTIAL_LIFE)


@cache
def _profile_endpoint(profile: str | None) -> str | None:
    with suppress(ImportError):
        import botocore.session

        session = botocore.session.Session(profile=profile)
        settings = session.full_config["profiles"].get(profile or "default", {})
        services = session.full_config.get("services", {}).get(settings.get("services"), {})
        return services.get("s3", {}).get("endpoint_url") or settings.get("endpoint_url")
    return None


def _has_federated_google_credentials() -> bool:
    """obstore reads a service account's key and a user's login, but not workload identity federation."""
    with suppress(KeyError, OSError, ValueError):
        kind = json.loads(Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_bytes())["type"]
        return kind not in ("service_account", "authorized_user")
    return False


def _google_credentials() -> Any:
    try:
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        raise ConfigError("Federated credentials need more packages: pip install google-auth requests") from None
    return GoogleCredentialProvider(google.auth.default(["https://www.googleapis.com/auth/devstorage.read_write"])[0])
