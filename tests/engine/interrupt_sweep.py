"""Raises at each line of Python that a call runs, in turn.

Rank 0 is interrupted. Afterwards the exception must have reached the caller, and either nothing is
lost, repeated or changed, or the communicator has failed and rank 1 has been told why.
"""

import os
import re
import sys
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

import commlib

ROOTS = tuple(
    os.path.dirname(__import__(name).__file__) for name in ("commlib", "commlib_backends")
)
KINDS = [KeyboardInterrupt, MemoryError, RuntimeError, ValueError]
LARGE = 20_000


class Injector:
    """Raises at the first line that no earlier run, from the same caller, was interrupted at."""

    mark = "injected"  # what an error says that it has caused

    def __init__(self, kind):
        self.kind, self.seen, self.error, self.place = kind, set(), None, None

    def __call__(self, frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_back.f_code.co_name
        # MPI itself calls `_finalizing`, and turns any exception there into an error of its own.
        if not place[0].startswith(ROOTS) or frame.f_code.co_name == "_finalizing":
            return None
        if event == "line" and place not in self.seen:
            self.seen.add(place)
            self.place, self.error = place, self.kind("injected")
            if self.kind is MemoryError:
                del frame  # it is the interpreter's own, so it must not look like a handler's
            raise self.error
        return self

    def attempt(self, call):
        """Gives (whether it was interrupted, the result)."""
        self.error = None
        sys.settrace(self)
        try:
            result = call()
        except BaseException as error:
            sys.settrace(None)
            if self.error is None:
                raise
            # A MemoryError may be reported as what it was: a refusal, or a transport's shortage.
            named = self.kind is MemoryError and "injected" in str(error)
            assert error is self.error or named, (self.place, error)
            self.notes = " ".join([str(error), *getattr(error, "__notes__", ())])
            return True, None
        sys.settrace(None)
        # Filling in another request's `out` is tried again, so a shortage there harms nobody.
        assert self.error is None or self.kind is MemoryError, f"swallowed at {self.place}"
        return self.error is not None, result


def numbered(number, size):
    return {"x": np.full(size, number), "step": number}


def strided(obj):
    return obj | {"x": np.repeat(obj["x"], 2)[::2]}


def check(got, number, size):
    assert got["step"] == number and (got["x"] == number).all() and len(got["x"]) == size, got


def receiving(size, receive, channel=False):
    def victim(comm, injector):
        rx = comm.recv_channel(1) if channel else None
        out = numbered(9, size)
        comm.send(None, 1, tag=1)
        hit, got = injector.attempt(lambda: receive(comm, rx, out))
        if got is None:
            out["x"].fill(9)  # a message that was put back must not live in `out`
        for number in (0, 1):
            if number or got is None:
                got = rx.recv() if channel else comm.recv(1)
            if isinstance(got, commlib.Request):
                with suppress(MemoryError):  # a refusal, which leaves the message
                    got = got.wait()
                got = comm.recv(1) if isinstance(got, commlib.Request) else got
            check(got[1] if isinstance(got, tuple) else got, number, size)
        return hit

    def peer(comm):
        tx = comm.send_channel(0, like=numbered(0, size)) if channel else None
        comm.recv(0, tag=1)
        for number in (0, 1):
            tx.send(numbered(number, size)) if channel else comm.send(numbered(number, size), 0)

    return victim, peer


def waiting(size, wait):
    def victim(comm, injector):
        request = comm.irecv(1, out=numbered(9, size))
        comm.send(None, 1, tag=1)
        hit, _ = injector.attempt(lambda: wait(request))
        try:
            check(request.wait(), 0, size)
        except MemoryError as refusal:
            assert "still waiting" in str(refusal)
            check(comm.recv(1), 0, size)
        check(comm.recv(1), 1, size)
        return hit

    return victim, receiving(size, None)[1]


def sending(size, send, channel=False, answered=False):
    def victim(comm, injector):
        tx = comm.send_channel(1, like=numbered(0, size)) if channel else None
        obj = numbered(0, size)
        hit, result = injector.attempt(lambda: send(comm, tx, obj))
        if isinstance(result, commlib.Request):
            result.wait()
        said = injector.notes if hit and result is None else ""
        obj["x"].fill(9)  # the call is over, so the array is the program's again
        tx.send(numbered(1, size)) if channel else comm.send(numbered(1, size), 1)
        if answered:
            check(result or comm.recv(1), 5, size)
        count = comm.recv(1, tag=2)
        assert hit or count == 2
        assert count == 1 or "not sent" not in said, said
        assert count == 2 or "was sent" not in said, said
        return hit

    def peer(comm):
        rx, count = comm.recv_channel(0) if channel else None, 0
        request = comm.isend(numbered(5, size), 0) if answered else None
        while True:
            got, count = rx.recv() if channel else comm.recv(0), count + 1
            check(got, got["step"], size)
            if got["step"]:
                break
        comm.send(count, 0, tag=2)
        assert request is None or request.wait() is None

    return victim, peer


def collective(size, reduce, planned=True):
    """The kernel reduces a tree by itself once an earlier call has made a plan for it."""

    def begin(comm):
        if planned:
            reduce(comm, np.ones(size))
        else:
            comm._view.plans.clear()

    def victim(comm, injector):
        begin(comm)
        x, started = np.ones(size), comm._view.collectives_started
        hit, result = injector.attempt(lambda: reduce(comm, x))
        if comm._view.collectives_started == started:
            result = reduce(comm, x)
        if comm.recv(1, tag=3) == "refused":
            result = reduce(comm, x)
        assert result is None or (result == 2).all()  # it may lack the memory for the result
        return hit

    def peer(comm):
        begin(comm)
        try:
            result = reduce(comm, np.ones(size))
        except commlib.MismatchError as error:
            assert "injected" in str(error) or "memory" in str(error).lower(), error
            comm.send("refused", 0, tag=3)
            result = reduce(comm, np.ones(size))
        else:
            comm.send("reduced", 0, tag=3)
        assert (result == 2).all()

    return victim, peer


def timing_out():
    def times_out(comm):
        with suppress(commlib.CommTimeout):
            comm.recv(1, timeout=0.001)

    def victim(comm, injector):
        hit, _ = injector.attempt(lambda: times_out(comm))
        comm.send(None, 1, tag=1)
        for number in (0, 1):
            check(comm.recv(1), number, 3)
        return hit

    return victim, receiving(3, None)[1]


def closing():
    def victim(comm, injector):
        comm.isend(numbered(0, LARGE), 1)
        return injector.attempt(comm.close)[0]

    return victim, lambda comm: check(comm.recv(0), 0, LARGE)


CALLS = {
    "recv": receiving(3, lambda comm, rx, out: comm.recv(1)),
    "recv-large-out": receiving(LARGE, lambda comm, rx, out: comm.recv(1, out=out)),
    "recv-out": receiving(3, lambda comm, rx, out: comm.recv(1, out=out)),
    "recv-converted": receiving(LARGE, lambda comm, rx, out: comm.recv(1, framework="numpy")),
    "recv_any": receiving(LARGE, lambda comm, rx, out: comm.recv_any()),
    "irecv": receiving(3, lambda comm, rx, out: comm.probe(1) and comm.irecv(1, out=out)),
    "channel.recv": receiving(3, lambda comm, rx, out: rx.recv(out=out), channel=True),
    "wait": waiting(LARGE, lambda request: request.wait()),
    "wait_any": waiting(3, lambda request: commlib.wait_any([request])),
    "send": sending(3, lambda comm, tx, obj: comm.send(obj, 1)),
    "send-large": sending(LARGE, lambda comm, tx, obj: comm.send(obj, 1)),
    "send-strided": sending(3, lambda comm, tx, obj: comm.send(strided(obj), 1)),
    "isend": sending(LARGE, lambda comm, tx, obj: comm.isend(obj, 1)),
    "channel.send": sending(LARGE, lambda comm, tx, obj: tx.send(obj), channel=True),
    "sendrecv": sending(LARGE, lambda comm, tx, obj: comm.sendrecv(obj, 1, 1), answered=True),
    "all_reduce": collective(3, lambda comm, x: comm.all_reduce(x, out=x)),
    "all_reduce-large": collective(LARGE, lambda comm, x: comm.all_reduce(x)),
    "all_reduce-first": collective(3, lambda comm, x: comm.all_reduce(x, out=x), planned=False),
    "timeout": timing_out(),
    "close": closing(),
}


def trial(job, comm, name, injector):
    """Gives "over", "harmless" or "failed"."""
    victim, peer = CALLS[name]
    outcome = "harmless"
    try:
        if comm.rank:
            peer(comm)
        elif not victim(comm, injector):
            outcome = "over"
        if name != "close":
            comm.barrier()
    except commlib.CommError as error:
        outcome = "failed"
        with pytest.raises(commlib.CommError):
            comm.irecv(0)
        # mpi4py may report a failed allocation as a BufferError.
        told = re.search(f"{injector.mark}|BufferError", str(error)) and "died" not in str(error)
        assert told and not isinstance(error, commlib.CommTimeout), (name, error)
    if outcome == "failed" or name == "close":
        comm.close()
    outcomes = job.all_gather(outcome)
    return "failed" if "failed" in outcomes else outcomes[0]


def sweep(job, name, injector, start):
    """Counts the outcomes. Each communicator that `start` gives is used until it fails."""
    outcomes = Counter()
    while not outcomes["over"]:
        with start() as comm:
            job.barrier()
            while not outcomes["over"]:
                try:
                    outcomes[outcome := trial(job, comm, name, injector)] += 1
                except BaseException as error:
                    error.add_note(f"in {name}, at {injector.place}")
                    raise
                if outcome == "failed" or name == "close":
                    break
    return outcomes


def call_at_each_line(job):
    """A handler's own call works or is refused, and the interrupted call does not notice."""
    outcomes = Counter()

    def handler(frame, event, argument):
        if event == "line" and (frame.f_code, frame.f_lineno) not in outcomes:
            outcomes[frame.f_code, frame.f_lineno] += 1
            try:
                job.send(None, 1, tag=7)
                outcomes["sent"] += 1
            except commlib.UsageError:
                outcomes["refused"] += 1
        return handler if frame.f_code.co_filename.startswith(ROOTS) else None

    for size in (3, LARGE):
        sys.settrace(None if job.rank else handler)
        got = job.sendrecv(numbered(job.rank, size), 1 - job.rank, 1 - job.rank)
        total = job.iall_reduce(np.ones(size)).wait()
        sys.settrace(None)
        check(got, 1 - job.rank, size)
        assert (total == 2).all()
    for _ in range(job.broadcast(None if job.rank else outcomes["sent"]) * job.rank):
        job.recv(0, tag=7)
    assert job.rank or outcomes["refused"] > 100
