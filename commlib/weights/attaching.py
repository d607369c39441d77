"""`attach_vllm`. The trainer only introduces itself, and the server then updates itself."""

from __future__ import annotations

import math
from contextlib import suppress
from time import monotonic

import xxhash
from msgspec.structs import replace

from commlib.eager import eager
from commlib.errors import CommError, CommTimeout, ConfigError, PeerError, UsageError
from commlib.start import launch
from commlib.weights import jobs
from commlib.weights.jobs import LOG
from commlib.weights.messages import HEARTBEAT
from commlib.weights.publisher import Publisher
from commlib.weights.vllm_routes import PROMPT_SECONDS, Order, Rejected, Routes

_FLAG = """--weight-transfer-config '{"backend": "commlib"}'"""
_RETRY_SECONDS, _MOST_RETRY_SECONDS = 0.5, 10.0


@eager
def attach_vllm(
    publisher: Publisher, url: str, *, address: str | None = None, api_key: str | None = None
) -> None:
    """Has the vLLM server at `url` follow the publisher from now on, also after a restart.

    Every rank of the trainer calls this function. It returns once the server's workers are
    connected, and have checked the names and shapes of the newest version if there is one. The
    server counts in `publisher.wait` and `publisher.subscribers`, with `url` as its name.

    `address` is the publisher's "host:port" as the server sees it, by default `publisher.address`.
    `api_key` goes with each HTTP request as a bearer token. The workers take the publisher's
    secret from their own COMMLIB_SECRET.

    The call raises ConfigError if the URL, the server's flags, the address or the secret is wrong,
    and MismatchError if the published model does not fit the server's. It raises CommTimeout if
    the server has not connected within the publisher's `timeout`. The publisher works after each.
    """
    if not isinstance(publisher, Publisher):
        raise UsageError(f"attach_vllm needs a Publisher, not a {type(publisher).__name__}")
    publisher._check_open()
    shared, made = publisher._shared, list[_Attachment]()

    def check() -> str:
        made.append(_Attachment(publisher, url, address, api_key))
        return url

    def judge(urls: list[str]) -> list[None]:
        jobs.same(urls, "url")
        made[0].start()
        return [None] * len(urls)

    jobs.agree(publisher._comm, "attach_vllm", check, judge, math.inf)  # rank 0 keeps the time
    with shared.changed:  # so that `subscribers` agrees, on a rank that has not heard yet
        shared.changed.wait_for(lambda: made[0].identity in shared.connected(), PROMPT_SECONDS)


class _Attachment:
    """One server, as the publisher's rank 0 looks after it."""

    def __init__(
        self, publisher: Publisher, url: str, address: str | None, api_key: str | None
    ) -> None:
        self._routes, self._url = Routes(url, api_key), url
        self._publisher, self._shared = publisher, publisher._shared
        launch.parse_address(address := publisher.address if address is None else address)
        # The identity outlasts restarts and further attachments, so `wait` counts a server once.
        self.identity = xxhash.xxh3_64_digest(self._shared.feed + url.encode())
        self._seconds = max(self._shared.timeout, PROMPT_SECONDS)
        timeout = jobs.bounded(self._shared.timeout)
        self._order = Order("remind", self.identity.hex(), url, address, api_key, timeout)

    def start(self) -> None:
        attached = self._publisher._attached
        try:
            self._check_server()
            attached.pop(self._url, None)
            self._introduce()
        except CommError as error:
            kind = ConfigError if isinstance(error, PeerError) else type(error)
            raise kind(f"cannot attach the vLLM server at {self._url}: {error}") from None
        with self._shared.changed:
            attached[self._url] = self
            self._shared.absences.pop(self._url, None)
        jobs.start("vllm", self._keep)

    def _check_server(self) -> None:
        """Raises ConfigError unless the URL leads to a vLLM server that can be updated."""
        cure = "Give the URL at which `vllm serve` listens, once its /health route answers"
        try:
            self._routes.get("version", PROMPT_SECONDS)["version"]
            cure = (
                "Start the server with VLLM_SERVER_DEV_MODE=1, which opens its routes for updates"
            )
            sizes = {
                self._routes.get(f"get_world_size?include_dp={each}", PROMPT_SECONDS)["world_size"]
                for each in ("true", "false")
            }
        except (LookupError, TypeError):
            raise ConfigError(f"what answers there is not vLLM. {cure}") from None
        except CommError as error:
            if isinstance(error, Rejected) and error.status in (401, 403):
                cure = "Pass the server's key as api_key="
            raise ConfigError(f"{error}. {cure}") from None
        if len(sizes) > 1:
            raise ConfigError(
                "commlib cannot update a server with --data-parallel-size. Start each replica as a "
                "server of its own, and attach each"
            )

    def _send(self, order: Order) -> None:
        try:
            self._routes.order(order, jobs.bounded(self._seconds))
        except Rejected as error:
            if "not configured" in str(error):
                raise ConfigError(f"the server has no engine for updates. Add {_FLAG}") from None
            cure = f"Start the server with {_FLAG}, and with this version of commlib installed"
            raise ConfigError(f"{error}. {cure}") from None

    def _introduce(self) -> None:
        """Waits until the server has connected, and has judged the newest version if any."""
        shared, end = self._shared, monotonic() + self._seconds
        with shared.changed:
            former = shared.connected().get(self.identity)

        def is_settled() -> bool:
            link = shared.connected().get(self.identity, former)
            if link is None or link is former:
                return False
            if link.verdict is not None and link.verdict.fault is not None:
                raise jobs.error_of(link.verdict.fault)
            return link.verdict is not None or self._publisher._version is None

        self._send(replace(self._order, step="attach"))
        try:
            while monotonic() < end:
                with shared.changed:
                    if shared.changed.wait_for(is_settled, HEARTBEAT):
                        return
                self._send(self._order)
            raise CommTimeout(
                f"its workers have not joined the publisher at {self._order.address} within "
                f"{self._seconds:g} s. The server's log may say why"
            )
        except CommError:
            with suppress(CommError):
                self._routes.post("shutdown_weight_transfer_engine", PROMPT_SECONDS)
            raise

    def _keep(self) -> None:
        """Reminds the server whenever it is not connected, which attaches it after a restart."""
        publisher, seconds, told = self._publisher, _RETRY_SECONDS, ""
        while not publisher._server.stopping.wait(seconds):
            if publisher._attached.get(self._url) is not self:
                return
            with self._shared.changed:
                if is_connected := self.identity in self._shared.connected():
                    self._shared.absences.pop(self._url, None)
            if is_connected:
                seconds, told = _RETRY_SECONDS, ""
                continue
            longer, seconds = min(2 * seconds, _MOST_RETRY_SECONDS), _RETRY_SECONDS
            is_up = False
            try:
                self._check_server()
                is_up = True
                self._send(self._order)
            except CommError as error:
                seconds = longer if is_up else seconds  # each refusal goes into the server's log
                with self._shared.changed:
                    self._shared.absences[self._url] = str(error)
                if told != (told := str(error)):
                    LOG.warning("commlib: still trying to attach %s again: %s", self._url, error)
