"""An exception at any line, or a signal at any moment, loses no message."""

import gc
import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
from interrupt_sweep import (
    CALLS,
    KINDS,
    LARGE,
    Injector,
    call_at_each_line,
    check,
    numbered,
    sweep,
)

import commlib
from commlib._kernel import current_call
from commlib.runtime import closing
from commlib.start.opening import Opening

PROCESSES = ["mpi", "torch"]
SOAK = bool(os.environ.get("SOAK"))


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    """A failed rank waits this long for a peer whose transport no longer answers."""
    monkeypatch.setattr(closing, "_GRACE_SECONDS", 0.02)


def sweep_call(job, name, **options):
    """Every kind at every line takes minutes, so by default the calls take turns."""
    start = partial(commlib.init, job.backend, timeout=10, **options)
    for kind in KINDS if SOAK else [KINDS[list(CALLS).index(name) % len(KINDS)]]:
        assert sweep(job, name, Injector(kind), start)["harmless"] >= 1


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.ranks(2, backends=["local", "mpi"])
def test_an_exception_at_each_line_of_each_call(comm, name):
    sweep_call(comm, name)


@pytest.mark.parametrize("name", CALLS if SOAK else ["recv", "send-large"])
@pytest.mark.ranks(2, backends=PROCESSES)
def test_an_exception_at_each_line_of_a_backend(comm, name, monkeypatch):
    if comm.backend == "torch":  # where closing cuts off a goodbye that a busy peer has not read
        monkeypatch.setattr(closing, "_GRACE_SECONDS", 1.0)
    sweep_call(comm, name, shared_memory=False)


@pytest.mark.ranks(2, backends=["local", *PROCESSES])
def test_a_handlers_own_call_at_each_line(comm):
    call_at_each_line(comm)


@contextmanager
def unmet(job, shared_memory):
    """Gives a communicator whose ranks have had no contact. On rank 0, only callers drive it."""
    with mock.patch.object(Opening, "_introduce"):
        comm = commlib.init(job.backend, timeout=10, shared_memory=shared_memory)
    with comm:
        if comm.rank == 0:
            comm._session._background.stop()
        job.barrier()
        yield comm


def converse(comm, attempt, rounds):
    """From first contact to the peer's goodbye, rank 0 repeats each call that `attempt` breaks.

    `attempt` gives (the interrupt or None, the result).
    """

    def persist(call, *arguments, **options):
        while True:
            error, result = attempt(partial(call, *arguments, **options))
            if error is None or "was sent" in " ".join(getattr(error, "__notes__", ())):
                return result

    for number in range(rounds):
        small, large = numbered(number, 3), numbered(number, LARGE)
        if comm.rank:
            check(comm.recv(0), number, 3)
            for message in (small, large, small):
                comm.send(message, 0)
            check(comm.recv(0), number, LARGE)
            continue
        persist(comm.send, small, 1)
        check(persist(comm.recv, 1, out=numbered(9, 3)), number, 3)
        check(persist(comm.recv, 1), number, LARGE)
        check(persist(comm.recv_any)[1], number, 3)
        persist(comm.isend(large, 1).wait)
    if comm.rank == 0:
        with pytest.raises(commlib.PeerError, match="no message will come, as rank 1 closed$"):
            persist(comm.recv, 1)
        persist(comm.irecv(0, tag=1).done)  # a poll of everything, which answers the goodbye
        with pytest.raises(commlib.PeerError, match="every other rank has closed"):
            persist(comm.recv_any)
        with pytest.raises(commlib.PeerError, match="cannot send, as rank 1 closed"):
            persist(comm.send, None, 1)
        check(comm.sendrecv(numbered(0, 3), 0, 0), 0, 3)  # so it has not failed


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.ranks(2, backends=PROCESSES)
def test_an_interrupt_at_any_line_from_hello_to_goodbye_fails_nothing(comm, shared_memory):
    injector, known = Injector(KeyboardInterrupt if shared_memory else ValueError), -1

    def attempt(call):
        hit, result = injector.attempt(call)
        assert trial._view.engine.failure is None, f"after an interrupt at {injector.place}"
        return injector.error if hit else None, result

    while comm.all_gather(len(injector.seen) > known)[0]:
        known = len(injector.seen)
        with unmet(comm, shared_memory) as trial:
            converse(trial, attempt, 1)
    callers = {caller for *_, caller in injector.seen}
    expected = {"hear_hello", "hear", "answer_goodbyes", "meet"} - {"meet" * (not shared_memory)}
    assert comm.rank or expected <= callers


class Preempted(Exception):
    pass


class Storm:
    """Real signals. One is raised at a time, and only inside the calls that it is given."""

    def __init__(self):
        self.is_armed, self.raised, self.caught = False, 0, 0

    def handle(self, number, frame):
        if self.is_armed and current_call() is not None:
            self.is_armed, self.raised = False, self.raised + 1
            raise Preempted

    def attempt(self, call):
        self.is_armed = True
        try:
            return None, call()
        except Preempted as error:
            self.caught += 1
            return error, None
        finally:
            self.is_armed = False

    @contextmanager
    def raging(self, seconds):
        previous = signal.signal(signal.SIGUSR2, self.handle)
        stop, main = threading.Event(), threading.get_ident()

        def pester():
            while not stop.wait(seconds):
                signal.pthread_kill(main, signal.SIGUSR2)

        thread = threading.Thread(target=pester)
        thread.start()
        gc.disable()  # Python drops what is raised in a collector's callback, such as JAX's
        try:
            yield
        finally:
            gc.enable()
            stop.set()
            thread.join()
            signal.signal(signal.SIGUSR2, previous)


@pytest.fixture(params=["plain", "hooked"])
def any_interpreter(request):
    """While torch.compile hooks Python's calls, a signal's handler may run after each return."""
    from torch._C._dynamo.eval_frame import set_eval_frame

    previous = set_eval_frame(False if request.param == "hooked" else None)
    yield
    set_eval_frame(previous)


@pytest.mark.usefixtures("any_interpreter")
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_storm_of_signals_loses_nothing_and_fails_nothing(comm, shared_memory):
    storm = Storm()
    for rounds in ([100] + [1] * 8) * (20 if SOAK else 1):
        with unmet(comm, shared_memory) as trial, storm.raging(3600 if comm.rank else 0.0002):
            converse(trial, storm.attempt, rounds)
    assert comm.rank or storm.caught == storm.raised > 0


@pytest.mark.ranks(2, backends=PROCESSES)
def test_a_handler_is_refused_every_call_but_close(comm):
    seen = []

    def handler(number, frame):
        if current_call() is not None and not seen:
            seen.append("entered")
            for call in (lambda: comm.send(1, 1), request.done, comm.barrier):
                with pytest.raises(commlib.UsageError, match="signal handler"):
                    call()
            comm.close()
            seen.append(repr(comm))

    if comm.rank:
        time.sleep(0.5)
        comm.send("kept", 0)
        with pytest.raises(commlib.PeerError, match="rank 0 closed"):
            comm.recv(0)
        return
    request = comm.irecv(1, tag=5)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR2]).start()
    previous = signal.signal(signal.SIGUSR2, handler)
    try:
        assert comm.recv(1) == "kept"
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert "closed" not in seen[1] and "closed" in repr(comm)
