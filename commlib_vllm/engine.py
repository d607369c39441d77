"""The class that vLLM makes on each worker. vLLM calls it between two steps of the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngine

from commlib.errors import ConfigError
from commlib.weights import jobs
from commlib.weights.vllm_routes import Order, sealed
from commlib_vllm.driver import Driver, Pause
from commlib_vllm.reloading import Model
from commlib_vllm.session import Session


@dataclass
class Update:
    token: str  # of the session


@contextmanager
def _told() -> Iterator[None]:
    """Raises any error in the form from which the caller of the route rebuilds it."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(sealed(jobs.fault_of(error))) from error


class CommlibEngine(WeightTransferEngine):  # type: ignore[misc]
    """Does a whole reload in `receive_weights`, so no other call finds the model half way."""

    init_info_cls, update_info_cls = Order, Update
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model, self._pause = Model(self.model, self.vllm_config, self.device), Pause()
        self._session: Session | None = None

    def init_transfer_engine(self, order: Order) -> None:
        with _told():
            if order.step == "connect":
                self._named(order.token).connect()
            elif order.step == "fit":
                self._named(order.token).fit()
            elif order.step == "attach" or self._session is None:
                self._attach(order)
            else:
                self._remind(self._session, order)

    def _attach(self, order: Order) -> None:
        self.shutdown()
        session = self._session = Session(order, get_world_group().cpu_group, self._model)
        if session.workers.rank == 0:
            jobs.start("vllm", Driver(session, self._model, self._pause).run)

    def _remind(self, session: Session, order: Order) -> None:
        if session.order.token != order.token:
            if session.order.address == order.address:
                raise ConfigError(f"it is the same server as {session.order.url}, and counts once")
            raise ConfigError(f"the server now follows the trainer at {session.order.address}")
        try:
            session.check_connecting()
        except Exception:
            self.shutdown()  # so that the next reminder starts afresh
            raise

    def _named(self, token: str) -> Session:
        if self._session is None or self._session.token != token:
            raise ConfigError("the request reached a server that is not in this session")
        return self._session

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update: Update) -> None:
        with _told():
            self._named(update.token).apply()

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()
