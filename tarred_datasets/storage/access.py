"""One dataset's way to its files: finding them, wherever they are, and the cache that serves them."""

import os
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any

from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.storage import urls
from tarred_datasets.storage.cache import Cache
from tarred_datasets.storage.fetch import pipes
from tarred_datasets.storage.fetch.gateways import AIS, HUB, AiStore, Hub
from tarred_datasets.storage.fetch.http import Http
from tarred_datasets.storage.fetch.origins import Remote, Spool
from tarred_datasets.storage.fetch.retries import Client, Refused
from tarred_datasets.storage.fetch.stores import Store
from tarred_datasets.storage.files import File, describe, stream
from tarred_datasets.storage.patterns import Kind, PathLike, Paths, expand, in_folder
from tarred_datasets.storage.threads import in_threads

_REQUESTS = 32


class Storage:
    def __init__(
        self,
        cache_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise ValueError(f"storage_options must be a dict, got a {type(storage_options).__name__}")
        self.cache = Cache(cache_dir, cache_size)
        self._http = Http(storage_options or {})
        self.store = Store({key: value for key, value in (storage_options or {}).items() if key != "headers"})
        self._ais = AiStore(storage_options or {})
        self._hub = Hub(storage_options or {}, self.store)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Storage":
        """The storage that a dataset's keyword arguments ask for."""
        return cls(options.get("cache_dir"), options.get("storage_options"), options.get("cache_size"))

    def client(self, url: str) -> Client:
        if url.startswith(AIS):
            return self._ais
        if url.startswith(HUB):
            return self._hub
        return self._http if urls.is_http(url) else self.store

    def locations(self, paths: Paths, kind: Kind) -> list[str]:
        """Expand `paths`. A path may still be a broken link, and a URL a folder or nothing."""
        return expand(paths, kind, self._list)

    def find(self, paths: Paths, kind: Kind) -> list[File]:
        """Expand `paths`, and note the present size and version of each file."""
        locations = self.locations(paths, kind)
        if all(map(urls.is_local, locations)):
            return [_local_file(location, kind) for location in locations]
        return [file for files in in_threads(partial(self._files_at, kind), locations, _REQUESTS) for file in files]

    def describe(self, location: str) -> File:
        if urls.is_local(location):
            return describe(location)
        shown = urls.shown(location)
        space = self.cache.space
        if location.startswith(urls.PIPE):
            source = partial(pipes.run, location, self._http.timeout * (self._http.retries + 1))
            return File(shown, -1, 0, Spool(self.cache.name(location, this_run=True), space, shown, source))
        remote = self.remote(location)
        return File(
            shown,
            remote.facts.size,
            0,
            remote if remote.facts.size >= 0 else Spool(remote.key, space, shown, remote.stream),
        )

    def remote(self, location: str) -> Remote:
        client = self.client(location)
        facts = client.describe(location)
        endpoint = [self.store.options.get("endpoint_url"), os.environ.get("AWS_ENDPOINT_URL")]
        if client is self._ais:
            endpoint = [self._ais.endpoint]
        identity = [urls.unsigned(location), facts.size, facts.version, None if client is self._http else endpoint]
        # Without a version there is no telling whether a later run meets the same bytes.
        return Remote(self.cache.name(identity, this_run=not facts.version), self.cache.space, client, location, facts)

    def decompressed(self, file: File, size: int = -1) -> File:
        """The content of a compressed file."""
        source: Callable[[], Generator[bytes, None, None]] = partial(stream, file)
        spool = Spool(self.cache.name(["decompressed", file]), self.cache.space, file.location, source)
        return File(file.location, size, 0, spool)

    def exists(self, location: str) -> bool:
        if urls.is_local(location):
            # A broken link counts, so that it is reported and what it stood for is not left out in silence.
            return os.path.lexists(location) and not os.path.isdir(location)
        try:
            self.client(location).describe(location)
        except (Refused, IsADirectoryError):
            return False
        return True

    def read_small(self, location: str) -> bytes | None:
        """A whole file without caching it, or None if it is not there."""
        try:
            if urls.is_url(location):
                return b"".join(self.client(location).stream(location, None))
            with open(location, "rb") as file:
                return file.read()
        except (Refused, OSError):
            return None

    def _list(self, pattern: str) -> list[str]:
        if pattern.startswith(AIS):
            raise ConfigError(f"{urls.shown(pattern)} cannot be listed. Name the objects by a range, as in {{0..511}}.")
        return self.store.list(pattern)

    def _files_at(self, kind: Kind, location: str) -> list[File]:
        if urls.is_local(location):
            return [_local_file(location, kind)]
        try:
            try:
                return [self.describe(location)]
            except IsADirectoryError:
                names = in_folder(location, self.store.list(urls.join(location, "*")), kind)
                return in_threads(self.describe, names, _REQUESTS)
        except ShardError as error:
            raise kind.error(str(error)) from None


def _local_file(path: str, kind: Kind) -> File:
    return describe(path, kind.error, or_folder=kind.takes_any_name)
