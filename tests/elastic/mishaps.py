"""mishaps.py NAME [ARGUMENT...]: plays that scene, with ranks that freeze, die, fork or run out."""

import atexit
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from forks import free_address

import commlib
from commlib.start import opening
from commlib_backends.torch_distributed import gloo, groups, meeting_places, rendezvous

SLACK = 4  # seconds that a busy machine may add to any promise
# The moments of a start at which a rank may stop: just before one of these functions.
MOMENTS = {
    "dialling": (meeting_places, "connect"),
    "roll call": (rendezvous, "_roll_call"),
    "gloo's keys": (gloo, "_connect"),
    "gloo's connections": (groups._Store, "get"),
    "first exchange": (opening.Opening, "_introduce"),
}
children = []


def start(function, *arguments):
    """The process ends as a script does, with its exit handlers."""
    if pid := os.fork():
        children.append(pid)
        return pid
    children.clear()
    try:
        function(*arguments)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    sys.exit()


def all_succeed(*pids):
    for pid in pids:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        children.remove(pid)
        assert code == 0, code


@atexit.register
def kill_the_rest():
    for pid in children:
        os.kill(pid, signal.SIGKILL)


def stop_at(moment, how):
    def stop(*_):
        time.sleep(0.3)  # for the others to come as far as they can
        os.kill(os.getpid(), getattr(signal, how))
        time.sleep(600)

    setattr(*MOMENTS[moment], stop)


def wait_until_stopped(pid):
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


@contextmanager
def within(seconds):
    begin = time.monotonic()
    yield
    assert time.monotonic() - begin < seconds + SLACK


def inventory():
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return threading.enumerate(), names, files, psutil.Process().net_connections()


def soon(test):
    end = time.monotonic() + 20
    while not test():
        assert time.monotonic() < end, inventory()
        time.sleep(0.02)


def holdings():
    return np.array([len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")])


def is_joining():
    return any(each.name in ("commlib-join", "commlib-connect") for each in threading.enumerate())


def callers_stop(how):
    """One caller stops at each moment. A healthy one still joins, and the trainer exits cleanly."""

    def trainer(rank):
        with commlib.init(address=own, rank=rank, world_size=2) as comm:
            comm.barrier()
            before, both = holdings(), None
            with comm.listen(door) as listener:
                while both is None:
                    with within(1):
                        both = listener.poll()
                    time.sleep(0.01)
                assert both.all_reduce(1) == 3
                both.close()
            if rank:  # and rank 0 exits while its joins are still being called off
                soon(lambda: holdings()[1] <= before[1] and not is_joining())

    def caller(moment):
        if moment:
            stop_at(moment, how)
        with commlib.init("local") as comm:
            assert comm.connect(door).all_reduce(1) == 3

    own, door = free_address(), free_address()
    trainers = [start(trainer, rank) for rank in range(2)]
    for moment in MOMENTS:
        wait_until_stopped(start(caller, moment))
    all_succeed(start(caller, None), *trainers)


def listeners_freeze():
    def trainer(door, moment):
        stop_at(moment, "SIGSTOP")
        commlib.init("local").listen(door).accept()

    def caller(door):
        with commlib.init("local") as comm:
            before = holdings()
            with within(3), pytest.raises(commlib.CommTimeout, match="connect timed out after 3 s"):
                comm.connect(door, timeout=3)
            soon(lambda: (holdings() <= before).all())

    doors = [free_address() for _ in MOMENTS]
    for door, moment in zip(doors, MOMENTS):
        start(trainer, door, moment)
    all_succeed(*[start(caller, door) for door in doors])


def ranks_freeze_in_init():
    def rank(address, number, moment):
        if moment:
            stop_at(moment, "SIGSTOP")
        with within(3), pytest.raises(commlib.CommTimeout, match="timed out after 3 s"):
            commlib.init(address=address, rank=number, world_size=2, timeout=3)

    healthy = []
    for moment, victim in zip(MOMENTS, itertools.cycle((1, 0))):
        start(rank, address := free_address(), victim, moment)
        healthy.append(start(rank, address, 1 - victim, None))
    all_succeed(*healthy)


def ranks_freeze_in_shrink():
    def rank(address, number, victim, moment):
        comm = commlib.init(address=address, rank=number, world_size=3, on_peer_loss="isolate")
        comm.barrier()
        if number == victim:
            stop_at(moment, "SIGSTOP")
        with within(5 + 5):
            assert comm.shrink(timeout=5).all_gather(number) == sorted({0, 1, 2} - {victim})
        with within(1):
            comm.close()

    healthy = []
    for moment, victim in zip(MOMENTS, itertools.cycle((0, 2))):
        address = free_address()
        ranks = [start(rank, address, number, victim, moment) for number in range(3)]
        healthy += ranks[:victim] + ranks[victim + 1 :]
    all_succeed(*healthy)


def handlers_raise():
    def interrupted(kind, call, *arguments, **options):
        def handler(*_):
            raise kind("from the handler")

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with within(1), pytest.raises(kind, match="from the handler"):
            call(*arguments, **options)

    def rank(kind):
        with commlib.init("local") as trainer, trainer.listen("127.0.0.1:0") as listener:
            for address in (listener.address, free_address()):
                with commlib.init("local") as comm:
                    interrupted(kind, comm.connect, address)
            interrupted(kind, listener.accept)
        for number in range(2):
            interrupted(kind, commlib.init, address=free_address(), rank=number, world_size=2)
        start(idle, address := free_address())
        comm = commlib.init(address=address, rank=0, world_size=2, on_peer_loss="isolate")
        comm.recv(1)
        interrupted(kind, comm.shrink)
        os.kill(children[0], signal.SIGSTOP)
        wait_until_stopped(children[0])
        interrupted(kind, comm.close)

    def idle(address):
        commlib.init(address=address, rank=1, world_size=2, on_peer_loss="isolate").send(None, 0)
        time.sleep(600)

    kinds = TimeoutError, ConnectionError, commlib.CommTimeout, commlib.ConfigError, RuntimeError
    all_succeed(*[start(rank, kind) for kind in (*kinds, KeyboardInterrupt)])


def sockets_of(pid):
    return {(each.laddr, each.raddr) for each in psutil.Process(pid).net_connections("tcp")}


def ranks_fork(launch):
    """Rank 0 has every kind of socket. Its children end, or outlive it."""

    def begin(rank):
        options = {"shared_memory": False, "timeout": 60}
        if launch == "address":
            return commlib.init(address=own, rank=rank, world_size=2, **options)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
        os.environ.update(zip(("MASTER_ADDR", "MASTER_PORT"), own.split(":")))
        return commlib.init(**options)

    def exercise(*comms):
        for comm in comms:
            assert (comm.all_reduce(np.ones(500_000)) == comm.world_size).all()

    def victim():
        with begin(0) as comm:
            alone = comm.split(comm.rank)
            with alone.listen(door) as listener, listener.accept() as both:
                exercise(comm, both)
                if not (leaver := os.fork()):
                    sys.exit()  # through every `with`
                assert os.waitpid(leaver, 0)[1] == 0
                exercise(comm, both, listener.accept())
                stayers = [subprocess.Popen(["sleep", "60"], close_fds=False).pid, os.fork()]
                if not stayers[1]:
                    time.sleep(60)
                    os._exit(0)
                comm.send((os.getpid(), stayers), 1)
                time.sleep(60)

    def survivor():
        alone, comm = commlib.init("local"), begin(1)
        comm.split(comm.rank)
        exercise(comm, both := alone.connect(door))
        exercise(comm, both, alone.connect(door))
        pid, stayers = comm.recv(0)
        children.extend(stayers)
        soon(lambda: all(sockets_of(each) <= inherited for each in stayers))
        os.kill(pid, signal.SIGKILL)
        for each in (comm, both):
            with within(1), pytest.raises(commlib.PeerError):
                each.recv(0)
        soon(lambda: psutil.Process(pid).num_threads() == 1)
        alone.listen(door), alone.listen(own)

    own, door = free_address(), free_address()
    inherited = sockets_of(os.getpid())
    start(victim)
    all_succeed(start(survivor))


def limit_descriptors(count):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def settled_holdings():
    """Counts once all that was dropped is freed, so that no leftover can hide a leak."""

    def is_settled():
        gc.collect()
        time.sleep(0.1)
        return not is_joining() and "commlib-free" not in {t.name for t in threading.enumerate()}

    soon(is_settled)
    return holdings()


def has_not_grown(level):
    """The open communicators' pools may each have hired a thread or two."""
    soon(lambda: (settled_holdings() - level <= (6, 0)).all())


def generations(count):
    def rank(number):
        limit_descriptors(1024)
        comm = first = commlib.init(address=own, rank=number, world_size=2, on_peer_loss="isolate")
        kept = comm.shrink().split(0)  # a sub-group, and a request, each keep their generation
        pending = (comm := comm.shrink()).irecv(1 - number, tag=1)
        lasting = comm.isend("late", 1 - number, tag=1) if number else None
        sender = comm if number == 0 else None
        comm = comm.shrink().shrink()
        if sender is not None:
            sender.send("late", 1, tag=1)
        assert (pending.wait(), kept.all_reduce(1)) == ("late", 2) and (lasting or sender)
        comm.barrier()
        level = settled_holdings()
        for generation in range(int(count)):
            if generation % 10 == 0 and number:  # an error's traceback refers to the communicator
                with pytest.raises(commlib.PeerError, match="called shrink"):
                    comm.barrier()
            comm = comm.shrink()
            comm.barrier()
            assert (holdings() < 500).all()
        has_not_grown(level)
        comm.barrier()
        first.close()
        assert "closed" in repr(comm)

    own = free_address()
    all_succeed(*[start(rank, number) for number in range(2)])


def joins(count):
    """Each side drops a communicator, closes it, aborts it, or has it fail."""

    def side(is_trainer):
        limit_descriptors(1024)
        with commlib.init("local") as comm:
            listener = comm.listen(door) if is_trainer else None
            for number in range(int(count)):
                both = listener.accept() if is_trainer else comm.connect(door)
                with suppress(commlib.PeerError):
                    assert both.all_reduce(1) == 2
                if number % 7 == is_trainer:
                    both.close()
                elif number % 7 == 2 + is_trainer:
                    both.abort()
                elif number % 14 == 4 + is_trainer:
                    with suppress(commlib.CommError):
                        both.barrier(timeout=0)
                comm.listen("127.0.0.1:0")
                del both
                if number == 0:
                    level = settled_holdings()
                assert (holdings() < 500).all()
            (listener.accept() if is_trainer else comm.connect(door)).close()  # frees a failed one
            has_not_grown(level)

    door = free_address()
    all_succeed(start(side, True), start(side, False))


def descriptors_run_out():
    """Whichever step finds none left says so, and works again once there are some."""

    def spare(count):
        gc.collect()
        free = (n for n in itertools.count() if not os.path.exists(f"/proc/self/fd/{n}"))
        limit_descriptors(next(itertools.islice(free, count, None)))

    def until_it_works(call):
        for count in range(0, 60, 3):
            spare(count)
            try:
                result = call()
            except commlib.CommError as error:
                assert "run out of file descriptors" in str(error), repr(error)
            else:
                assert count
                return result
            finally:
                limit_descriptors(1024)
        raise AssertionError("it never worked")

    def trainer(is_short):
        with commlib.init("local") as comm:
            comm.listen("127.0.0.1:0").close()  # which imports what it needs
            listener = until_it_works(lambda: comm.listen(doors[is_short]))
            both = until_it_works(listener.accept) if is_short else listener.accept()
            assert both.all_reduce(1) == 2

    def caller(is_short):
        with commlib.init("local") as comm:
            comm.listen("127.0.0.1:0").close()
            both = until_it_works(lambda: comm.connect(doors[0])) if is_short else None
            while both is None:
                try:
                    both = comm.connect(doors[1])
                except commlib.PeerError as error:
                    assert "the other job cannot join" in str(error)
            assert both.all_reduce(1) == 2

    def alone():
        options = {"rank": 0, "world_size": 1, "on_peer_loss": "isolate"}
        commlib.init(address=own, **options).close()
        until_it_works(until_it_works(lambda: commlib.init(address=own, **options)).shrink)

    own, doors = free_address(), [free_address(), free_address()]
    all_succeed(start(alone), *[start(f, short) for f in (trainer, caller) for short in (0, 1)])


globals()[sys.argv[1]](*sys.argv[2:])
print("all well")
