"""The thread that polls the engine while whoever should be driving it is stuck in a GPU call.

A cold NCCL call waits for the peer. Loading a kernel, or allocating when memory is short, waits for
NCCL's running kernels. Any of them may need this rank to answer a peer, or to time out and abort.
"""

from __future__ import annotations

import threading

from commlib.gpu.card import Card
from commlib.runtime.engine import Engine, local_failure
from commlib.runtime.guard import guarded
from commlib.runtime.operation import Call

_PATIENCE_SECONDS = 0.05  # longer than any nap of a waiter or of the background thread


def stand_by(card: Card, stopped: threading.Event) -> None:
    card.prepare_thread()
    engine, polls = card.engine, -1
    while not stopped.wait(_PATIENCE_SECONDS) and engine.core.failure is None:
        guarded(_relieve, (engine, polls))
        polls = engine.polls


def _relieve(call: Call, arguments: tuple[Engine, int]) -> None:
    engine, polls = arguments
    try:
        engine.relieve(polls)
    except Exception as error:
        engine.unwind(call, error)
        engine.fail(local_failure(engine.rank, "the standby thread", error))
