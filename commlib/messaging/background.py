"""The thread that drives an engine while the program computes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic

from commlib.arrays import memory
from commlib.errors import CommError
from commlib.messaging.engine import Engine

_TICK, _SLOW_TICK = 0.001, 0.004
_LONGEST_NAP = 0.02
_HOUSEKEEPING_SECONDS = 0.5


class Background:
    def __init__(self, engine: Engine, housekeeping: Callable[[], None]) -> None:
        self._engine = engine
        self._housekeeping = housekeeping
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="commlib-progress", daemon=True)
        if engine.threaded:
            self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._engine.alarm.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        engine = self._engine
        calls, prepared = engine.calls, False
        tick = _SLOW_TICK if engine.wakes else _TICK  # such a transport moves data by itself
        active = swept = tidied = monotonic()
        while not self._stopped:
            now = monotonic()
            if now - tidied > _HOUSEKEEPING_SECONDS:
                tidied = now
                memory.trim()
                self._housekeeping()
            if not prepared and engine.gpu.in_use:
                prepared = True
                engine.gpu.prepare_thread()
            # A caller that is making calls drives the engine itself, and would only be slowed.
            calling = calls != engine.calls
            if calling:
                calls, active = engine.calls, now
            if not engine.waiters and (not calling or now - swept > _LONGEST_NAP):
                swept = now
                try:
                    moved = engine.step()
                except Exception as error:
                    engine.fail_now(CommError(f"rank {engine.rank}: progress stopped: {error!r}"))
                    raise
                if moved:
                    active = now
                if not calling and (moved or engine.moving or engine.wakes):
                    if not moved:
                        engine.pause(now, now - active, _LONGEST_NAP)
                    continue
            nap = min((now - active) / 16, _LONGEST_NAP)
            engine.dozing = nap > tick
            # Each wake-up holds a busy caller up for some tens of microseconds.
            kicked, engine.kicked = engine.kicked, False
            engine.alarm.wait(_SLOW_TICK if calling and not kicked else max(nap, tick))
            engine.alarm.clear()
