"""Calls a vLLM server's HTTP routes. The trainer does so, and so does the server's first worker."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit

import msgspec

from commlib.errors import CommError, PeerError, UsageError
from commlib.weights import jobs
from commlib.weights.jobs import Fault

PROMPT_SECONDS = 10.0  # for a connection, and for an answer that needs no worker
_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_SEALED = re.compile(r"<commlib (\w+): ([^<>]*)>")


class Order(msgspec.Struct):
    """What every worker's engine gets from the route that initialises it.

    The trainer sends "attach", which displaces any other trainer. While the server is not
    connected, the trainer sends "remind", which attaches a server that follows nobody, and raises
    what keeps an attached one from connecting. The first worker sends "connect" and "fit".
    """

    step: Literal["attach", "remind", "connect", "fit"]
    token: str  # names the attachment in the trainer's orders, and the session in the worker's
    url: str = ""
    address: str = ""
    api_key: str | None = None
    timeout: float | None = None  # of the link to the publisher


class Rejected(CommError):
    """The server answered with an error that is not commlib's."""

    def __init__(self, route: str, status: int, text: str) -> None:
        super().__init__(f"/{route} answered with status {status}: {text[:500]}")
        self.status = status


def sealed(fault: Fault) -> str:
    """Gives an error as a text that survives vLLM, which wraps errors and strips their paths."""
    kind, text = fault
    return f"<commlib {kind}: {quote(text, safe=' ,:;=()[]')}>"


class Routes:
    """`url` may end in /v1, as an OpenAI client's does. Raises UsageError for a malformed one."""

    def __init__(self, url: object, api_key: object) -> None:
        try:
            parts = urlsplit(url if isinstance(url, str) else "")
            kind, port = _CONNECTIONS[parts.scheme], parts.port
            if not parts.hostname or parts.username or re.search(r"[^!-~]", str(url)):
                raise ValueError
        except (KeyError, ValueError):
            raise UsageError(f'url must be like "http://host:8000", not {url!r}') from None
        port = kind.default_port if port is None else port
        self._connection, self._is_kept = kind(parts.hostname, port, timeout=PROMPT_SECONDS), False
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            if not (isinstance(api_key, str) and api_key.isascii() and api_key.isprintable()):
                raise UsageError("api_key must be None or a str of printable ASCII characters")
            self._headers["Authorization"] = f"Bearer {api_key}"

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """Has the calls inside share one connection, which makes each quicker."""
        self._is_kept = True
        try:
            yield
        finally:
            self._is_kept = False
            self._connection.close()

    def get(self, route: str, seconds: float | None = None) -> Any:
        return self._call("GET", route, None, seconds)

    def post(self, route: str, seconds: float | None = None, **body: object) -> Any:
        return self._call("POST", route, msgspec.json.encode(body), seconds)

    def order(self, order: Order, seconds: float | None = None) -> None:
        self.post("init_weight_transfer_engine", seconds, init_info=order)

    def _call(self, method: str, route: str, body: bytes | None, seconds: float | None) -> Any:
        """Raises the engine's own error, or Rejected, or PeerError if there is no answer."""
        connection, status = self._connection, 0
        try:
            connection.request(method, f"{self._prefix}/{route}", body, self._headers)
            connection.sock.settimeout(seconds)
            with connection.getresponse() as response:
                status, text = response.status, response.read().decode(errors="replace")
        except (OSError, HTTPException, UnicodeError) as error:
            why = getattr(error, "strerror", None) or repr(error)
            raise PeerError(f"/{route} got no answer ({why})") from None
        finally:
            if status != 200 or not self._is_kept:  # the server may hang up after an error
                connection.close()
        if found := _SEALED.search(text):
            raise jobs.error_of((found[1], unquote(found[2])))
        try:
            if status == 200:
                return json.loads(text)
        except ValueError:
            pass
        raise Rejected(route, status, text)
