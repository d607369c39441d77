"""The thread that drives an engine while the program computes."""

from __future__ import annotations

import threading
from contextlib import suppress
from queue import Empty
from time import monotonic

from commlib.arrays import memory
from commlib.runtime.engine import Engine, local_failure
from commlib.runtime.guard import guarded
from commlib.runtime.operation import Call
from commlib.runtime.trace import Trace

_TICK, _SLOW_TICK = 0.001, 0.004
_LONGEST_NAP = 0.02
_HOUSEKEEPING_SECONDS = 0.5


class Background:
    def __init__(self, engine: Engine) -> None:
        self.trace: Trace | None = None
        self._engine = engine
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="commlib-progress", daemon=True)
        if engine.threaded:
            self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._engine.alarm.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _step(self, call: Call, sweep: bool) -> bool:
        """Any error here has no caller to go to, so it fails the communicator."""
        engine = self._engine
        try:
            if sweep:
                return engine.step(call, True)
            engine.work(call, True)
        except Exception as error:
            engine.unwind(call, error)
            engine.fail(local_failure(engine.rank, "the background thread", error))
        return False

    def _run(self) -> None:
        engine, driver = self._engine, self._engine.driver
        engine.background_thread = threading.get_ident()
        calls, prepared, failure = engine.calls, False, None
        active = moved_at = swept = tidied = monotonic()
        while not self._stopped:
            now = monotonic()
            if now - tidied > _HOUSEKEEPING_SECONDS or failure is not engine.core.failure:
                tidied, failure = now, engine.core.failure
                memory.trim()
                if self.trace is not None:
                    self.trace.flush()
            if not prepared and engine.gpu_in_use:
                prepared = True
                engine.gpu.prepare_thread()
            # A caller that is making calls drives the engine itself, and would only be slowed.
            calling, calls = calls != engine.calls, engine.calls
            handed_over, engine.handed_over = engine.handed_over, False
            active = now if calling else active
            moved_at = now if handed_over else moved_at
            urgent = failure is None and bool(driver.awaited or driver.busy_until())
            if not engine.waiters and (urgent or not calling or now - swept > _LONGEST_NAP):
                swept = now
                if moved := guarded(self._step, True):
                    active = moved_at = now
                unsent = driver.segment is not None and driver.segment.has_unsent()
                if urgent or (not calling and (moved or unsent or driver.wakes)):
                    if not moved:
                        quiet = now - (moved_at if urgent else active)
                        engine.pause(now, quiet, _LONGEST_NAP, driver.wakes or unsent)
                    continue
            elif driver.deferred:
                guarded(self._step, False)
            # Each wake-up holds a busy caller up for some tens of microseconds.
            tick = _SLOW_TICK if calling and not handed_over else _TICK
            nap = max(min((now - active) / 16, _LONGEST_NAP), tick)
            engine.dozing = nap > _TICK
            if not (engine.dozing and engine.handed_over):
                with suppress(Empty):
                    engine.alarm.get(timeout=nap)
