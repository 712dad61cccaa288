"""Objects over HTTP: their ranges, versions and redirects, and what each status means."""

import base64
import contextlib
import re
import ssl
import string
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

import urllib3
from urllib3 import BaseHTTPResponse

from tarred_datasets.errors import ShardError, TarredError
from tarred_datasets.storage.fetch import connections
from tarred_datasets.storage.fetch.retries import (
    LEAST_PROGRESS,
    Client,
    Facts,
    Refused,
    TooSlow,
    Transient,
    absent,
    changed,
    forbidden,
    is_transient,
    wait_asked,
)
from tarred_datasets.storage.urls import is_http, shown

_HEAD = 512
_PIECE = 1 << 20
_MOST_DRAINED = 64 << 10
_MOST_HOPS = 10
_MOST_REMEMBERED = 1 << 16
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")


class _Hop(NamedTuple):
    url: str
    headers: dict[str, Any]


# Where the redirects of a URL, asked with certain headers, last ended.
_redirected: dict[tuple[str, str], _Hop] = {}


class Http(Client):
    def _address(self, url: str) -> str:
        """The http(s) URL that serves a location."""
        return url

    def _headers(self, url: str) -> dict[str, Any]:
        return {**self.options.get("client_kwargs", {}).get("headers", {}), **self.options.get("headers", {})}

    def _version(self, response: BaseHTTPResponse) -> str:
        return (response.headers.get("ETag") or response.headers.get("Last-Modified") or "").removeprefix("W/")

    def _describe(self, url: str) -> Facts:
        # A GET, because a signed URL is good for one method only.
        with self._get(url, f"0-{_HEAD - 1}", shortcut=False) as response:
            if response.status == 416:
                return Facts(0, "empty")
            _, size = _extent(response)
            return Facts(size, self._version(response), response.status == 206, response.read(_HEAD))

    def _pieces(self, url: str, facts: Facts | None, start: int, stop: int) -> Iterator[bytes]:
        may_be_done = False
        while True:
            byte_range = f"{start}-{stop - 1 if stop > 0 else ''}" if start or stop > 0 else None
            with self._get(url, byte_range, shortcut=facts is not None) as response:
                if response.status == 416 and may_be_done:
                    return
                at, size = _extent(response)
                if response.status == 416 or (facts and _differs(facts, size, self._version(response))):
                    raise changed(url)
                if at > start:
                    raise Transient(f"the server answered from byte {at}")
                stop = size if stop < 0 else stop
                while at != stop and (piece := _read(response, _PIECE if stop < 0 else min(_PIECE, stop - at))):
                    at += len(piece)
                    if at > start:  # A server without ranges starts over.
                        yield piece[max(len(piece) - (at - start), 0) :]
                if at < stop:
                    raise Transient("the connection was closed early")
                if stop >= 0 or response.status == 200 or at <= start:
                    return
            # A server may send less than the range. If it gives no size, only a refusal shows that this was all.
            start, may_be_done = at, True

    @contextlib.contextmanager
    def _get(self, url: str, byte_range: str | None, shortcut: bool) -> Iterator[BaseHTTPResponse]:
        try:
            response = self._answer(url, byte_range, shortcut)
            if response.status not in (200, 206, 416):
                _finish(response)
                raise _failure(url, response)
            try:
                yield response
            except BaseException:
                _hang_up(response)
                raise
            _finish(response)
        except urllib3.exceptions.ReadTimeoutError:
            raise TooSlow(f"it timed out, with under {LEAST_PROGRESS >> 10} KiB in {self.timeout:g} s") from None
        except TarredError:
            raise
        except ValueError:
            raise ShardError(f"{shown(url)} is not a valid URL, or a header is not valid. Correct it.") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            if error.args and isinstance(reason := error.args[0], ssl.SSLCertVerificationError):
                raise ShardError(
                    f"{shown(url)} has a certificate that is not trusted: {reason.verify_message}. Install the 'http' "
                    "extra, or name its authority in SSL_CERT_FILE."
                ) from None
            raise Transient(str(error) or type(error).__name__) from None

    def _answer(self, url: str, byte_range: str | None, shortcut: bool) -> BaseHTTPResponse:
        """The answer after all redirects. With `shortcut`, first ask where they led the last time."""
        first = hop = _first_hop(self._address(url), self._headers(url))
        key = first.url, repr(first.headers)
        if shortcut and (known := _redirected.get(key)):
            # Whatever fails there, such as a signature that has expired, the first server may know a new place.
            with contextlib.suppress(OSError, urllib3.exceptions.HTTPError):
                response = self._send(known, byte_range)
                if response.status in (200, 206, 416) or wait_asked(response.status, response.headers):
                    return response
                _finish(response)
        _redirected.pop(key, None)
        for _ in range(_MOST_HOPS + 1):
            response = self._send(hop, byte_range)
            if not (location := response.get_redirect_location()):
                if len(_redirected) >= _MOST_REMEMBERED:
                    _redirected.clear()
                if hop is not first and response.status in (200, 206):
                    _redirected[key] = hop
                return response
            _finish(response)
            hop = _next_hop(hop, location)
            if not is_http(hop.url):
                raise Refused(f"{shown(url)} redirects to {shown(hop.url)}, which is not HTTP. Check the URL.")
        raise Refused(f"{shown(url)} redirects more than {_MOST_HOPS} times. Check the URL.")

    def _send(self, hop: _Hop, byte_range: str | None) -> BaseHTTPResponse:
        headers = {"User-Agent": "tarred_datasets"} | hop.headers
        if byte_range:
            headers["Range"] = f"bytes={byte_range}"
        return connections.get(hop.url, headers, self.timeout)


def _first_hop(url: str, headers: dict[str, Any]) -> _Hop:
    headers = {name.title(): value for name, value in headers.items()}
    if user := urllib.parse.urlsplit(url).netloc.rpartition("@")[0]:
        headers["Authorization"] = f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(user)).decode()}"
    return _Hop(url, headers)


def _next_hop(hop: _Hop, location: str) -> _Hop:
    """The user's headers follow a redirect only to the same server."""
    url = urllib.parse.urljoin(hop.url, urllib.parse.quote(location, string.punctuation, "latin-1"))
    return _Hop(url, hop.headers if _server(url) == _server(hop.url) else {})


def _server(url: str) -> tuple[str, str | None, int]:
    parts = urllib.parse.urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _read(response: BaseHTTPResponse, most: int) -> bytes:
    return response.read1(most, decode_content=False)


def _finish(response: BaseHTTPResponse) -> None:
    """Read what little is left, which frees the connection for the next request. A whole object may be anything."""
    if response.status != 200:
        with contextlib.suppress(OSError, urllib3.exceptions.HTTPError):
            response.read(_MOST_DRAINED)
    _hang_up(response)


def _hang_up(response: BaseHTTPResponse) -> None:
    """The connection of a body that was read to its end is back in the pool already, and stays open."""
    response.close()
    response.release_conn()


def _failure(url: str, response: BaseHTTPResponse) -> Exception:
    status = response.status
    if is_transient(status):
        return Transient(f"the server answers {status}", wait_asked(status, response.headers))
    if status == 404:
        return absent(url)
    if status in (401, 403):
        return forbidden(url, status)
    if status == 407:
        return Refused(f"{shown(url)} is refused by the proxy (407). Put user:password@ into the proxy's URL.")
    return Refused(f"{shown(url)} gets the answer {status}. Check the URL.")


def _extent(response: BaseHTTPResponse) -> tuple[int, int]:
    """Where the body starts in the object, and the object's size or -1."""
    if response.status == 206:
        match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if match is None:
            raise Transient("the server's Content-Range is not valid")
        return int(match[1]), -1 if match[2] == "*" else int(match[2])
    length = response.headers.get("Content-Length", "")
    return 0, int(length) if length.isdecimal() else -1


def _differs(facts: Facts, size: int, version: str) -> bool:
    return (min(size, facts.size) >= 0 and size != facts.size) or version != facts.version
