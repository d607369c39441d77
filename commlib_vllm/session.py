"""One worker's part in following one publisher. All workers make each call, on their main thread.

The feed's follower receives versions in the background, as it does for a `Subscriber`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

import commlib
from commlib.errors import CommError, CommTimeout, ConfigError, MismatchError, PeerError, UsageError
from commlib.weights import jobs
from commlib.weights.catalog import Catalog
from commlib.weights.following import Follower, Goal
from commlib.weights.jobs import Fault
from commlib.weights.messages import Hello, decode, encode
from commlib.weights.plans import Terms
from commlib.weights.staging import Copy, Receipt
from commlib.weights.vllm_routes import Order
from commlib_vllm import fitting
from commlib_vllm.loading import Loader, PlanFailed
from commlib_vllm.reloading import Model, Trace


class Session:
    follower: Follower  # from `connect` on

    def __init__(self, order: Order, group: object, model: Model) -> None:
        self.order, self._model = order, model
        self.workers = commlib.wrap(group, device="cpu")
        self.token: str = self._firsts(os.urandom(8).hex())
        self.closed = threading.Event()
        self.obstacle: Fault | None = None  # which only a new session can get past
        self.misfit: str | None = None  # why the published tree does not fit
        self.unused: list[str] = []  # the published arrays that vLLM does not load
        self.is_unchecked = False  # whether vLLM could not trace its loaders for that tree
        self.applied: Receipt | None = None
        self._loader: Loader | None = None
        self._traces: list[Trace] = []

    def _firsts(self, own: Any) -> Any:
        """Gives the first worker's value."""
        return self.workers.broadcast(None if self.workers.rank else own)

    def connect(self) -> None:
        order, private = self.order, jobs.private_copy(self.workers, "connect")
        options, timeout = jobs.link_options(self.workers, {"timeout": order.timeout})
        connect = partial(private.connect, order.address, **options)
        # A server that is gone may be back on its checkpoint, or on another trainer's weights.
        hello = Hello(order.url, bytes.fromhex(order.token), counts_when_gone=False)
        terms = Terms(False, False)
        self.follower = Follower(private, connect, hello, terms, timeout, Goal(0, [], b""))

    def check_connecting(self) -> None:
        """Raises what keeps the workers from joining the publisher, if waiting will not help."""
        fault = self.obstacle
        if fault is not None and self.closed.is_set():
            raise jobs.error_of(fault)
        if hasattr(self, "follower") and (problem := self.follower.problem) and not problem.mark:
            fault = problem.fault
        if (fault := self._firsts(fault)) is None:
            return
        if "has another secret" in fault[1]:
            raise ConfigError(
                f"the publisher at {self.order.address} has another secret than the server. Start "
                "the server with the publisher's secret in COMMLIB_SECRET"
            )
        raise jobs.error_of(fault)

    def fit(self) -> None:
        """Finds what each worker needs of a newly published tree, and has the follower fetch it."""
        unmatched = self.follower.unmatched
        news = self._firsts(unmatched and (unmatched.outline, encode(unmatched.catalog)))
        if news is None:
            return
        self._loader, self.misfit, self.unused, self.is_unchecked = None, None, [], False
        try:
            arrays = fitting.arrays_in(decode(news[1], Catalog))
            facts = self._gather(
                lambda: (vars(self._model.trace(arrays)), self._model.is_plannable())
            )
            self._traces = [Trace(**trace) for trace, _ in facts]
            self.is_unchecked = not all(trace.boxes for trace in self._traces)
            is_planned = not self.is_unchecked and all(is_plannable for _, is_plannable in facts)
            self._aim(fitting.fit(arrays, self._traces, self.workers.rank, is_planned), news[0])
        except MismatchError as error:
            self.misfit = str(error)
            self.follower.aim(claims=[], outline=news[0])

    def _aim(self, fit: fitting.Fit, outline: bytes | None) -> None:
        self._loader, self.unused = Loader(self._model, fit, self.workers), fit.unused
        self.follower.aim(claims=fit.claims, outline=outline, on_disk=not fit.boxes)

    def _gather(self, step: Callable[[], Any]) -> list[Any]:
        """Lists every worker's result. If any worker fails, all raise MismatchError."""
        result = text = None
        try:
            result = step()
        except Exception as error:
            jobs.LOG.exception("commlib: worker %d failed", self.workers.rank)
            text = jobs.fault_of(error)[1]
        results, texts = zip(*self.workers.all_gather((result, text)))
        for rank, text in enumerate(texts):
            if text is not None:
                raise MismatchError(f"on worker {rank}, {text}")
        return list(results)

    def apply(self) -> None:
        """Reloads the model with the newest version that every worker has staged."""
        follower = self.follower
        with follower.pinned(), torch.no_grad():
            number = self.workers.all_reduce(follower.staging.number, op="max")
            with follower.changed:
                copy = follower.staging.find(number)
            receipt = copy and copy.receipt
            if not (copy and receipt and self._loader and receipt.goal == follower.goal.number):
                raise UsageError("the workers have no version to apply")
            try:
                self._reload(self._loader, copy)
            except (PeerError, CommTimeout) as error:  # the workers' communicator has failed
                self.obstacle = "PeerError", f"an update broke off: {error}"
                self.close()  # so the trainer finds the server gone, and attaches it again
                raise
            self.applied = receipt

    def _reload(self, loader: Loader, copy: Copy) -> None:
        model, has_begun, has_plan = self._model, False, True

        def write_boxes() -> None:
            nonlocal has_begun, has_plan
            model.begin()
            has_begun = True
            try:
                loader.write_boxes(copy)
            except PlanFailed:
                has_plan = False
                raise

        was_torn, model.is_torn = model.is_torn, True
        try:
            self._gather(write_boxes)
            self._gather(partial(loader.load_wholes, copy))
            self._gather(model.finish)
        except CommError:
            if has_begun:
                model.call_off()
            begun, planned = zip(*self.workers.all_gather((has_begun, has_plan)))
            model.is_torn = was_torn or any(begun)
            if not all(planned):
                whole = fitting.fit(loader.fit.arrays, self._traces, self.workers.rank, False)
                self._aim(whole, self.follower.goal.outline)
            raise
        model.is_torn = False

    def close(self) -> None:
        """Waits for no other worker, as vLLM also calls it on a worker that is ending alone."""
        if self.closed.is_set():
            return
        self.closed.set()
        with suppress(CommError):
            if hasattr(self, "follower"):
                self.follower.close(False)
        self.workers.abort("the server has stopped following its trainer")
        with suppress(CommError):
            self.workers.close(timeout=jobs.CLOSE_SECONDS)
