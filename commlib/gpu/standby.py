"""The thread that polls the engine while whoever should be driving it is stuck in a GPU call.

A cold NCCL call waits for the peer. Loading a kernel, or allocating when memory is short, waits for
NCCL's running kernels. Any of them may need this rank to answer a peer, or to time out and abort.
"""

from __future__ import annotations

import threading

from commlib.gpu.card import Card
from commlib.runtime.engine import Engine
from commlib.runtime.guard import guarded

_PATIENCE_SECONDS = 0.05  # longer than any nap of a waiter or of the background thread


def stand_by(card: Card, stopped: threading.Event) -> None:
    card.prepare_thread()
    engine, polls = card.engine, -1
    while not stopped.wait(_PATIENCE_SECONDS) and engine.failure is None:
        guarded(_relieve, engine, polls)
        polls = engine.polls


def _relieve(engine: Engine, polls: int) -> None:
    try:
        engine.change(engine.relieve, polls)
    except Exception as error:
        engine.break_off("the standby thread", error)
