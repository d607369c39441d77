"""The thread that drives an engine while the program computes."""

from __future__ import annotations

import threading
from contextlib import suppress
from queue import Empty
from time import monotonic

from commlib.arrays import memory
from commlib.runtime.engine import Engine
from commlib.runtime.guard import guarded
from commlib.runtime.trace import Trace

_TICK, _SLOW_TICK = 0.001, 0.004
_SWEEP_SECONDS, _LONGEST_NAP = 0.02, 0.1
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
        self._engine.notify()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _step(self, may_poll: bool) -> bool:
        """Any error here has no caller to go to, so it fails the communicator."""
        try:
            return self._engine.step(True, may_poll)
        except Exception as error:
            self._engine.break_off("the background thread", error)
        return False

    def _run(self) -> None:
        engine = self._engine
        engine.background_thread = threading.get_ident()
        calls, prepared, failure = engine.calls, False, None
        active = moved_at = swept = tidied = monotonic()
        while not self._stopped:
            now = monotonic()
            if now - tidied > _HOUSEKEEPING_SECONDS or failure is not engine.failure:
                tidied, failure = now, engine.failure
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
            urgent = failure is None and bool(
                engine.awaited or engine.natives or engine.is_moving()
            )
            if not engine.waiters and (urgent or not calling or now - swept > _SWEEP_SECONDS):
                swept, progress = now, engine.progress
                if moved := guarded(self._step, True):
                    active = moved_at = now
                if urgent or (not calling and (moved or engine.will_be_woken())):
                    if not moved:
                        engine.pause(progress, now - (moved_at if urgent else active), _LONGEST_NAP)
                    continue
            elif engine.deferred:
                guarded(self._step, False)
            # Each wake-up holds a busy caller up for some tens of microseconds.
            tick = _SLOW_TICK if calling and not handed_over else _TICK
            nap = max(min((now - active) / 16, _LONGEST_NAP), tick)
            engine.dozing = nap > _TICK
            if not (engine.dozing and engine.handed_over):
                with suppress(Empty):
                    engine.alarm.get(timeout=nap)
