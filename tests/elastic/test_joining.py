"""Jobs that were launched apart, and the door at which they meet."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import numpy as np
import pytest
from namespaces import ADDRESSES, hosts  # noqa: F401

import commlib
from commlib.start import line

HERE = Path(__file__).parent
SECRET = "open sesame"
JOB = """
    import sys, time, commlib, numpy as np
    role, address, delay = sys.argv[1:]
    with commlib.init(timeout=90) as comm:
        time.sleep(float(delay))
        both = comm.listen(address).accept() if role == "listen" else comm.connect(address)
        total = both.all_reduce(np.full(500_000, both.rank))
        backends = both.all_gather(comm.backend)
        sys.stdout.write(f"{both.rank} {both.remote_ranks} {total[-1]} {backends}\\n")
"""


def check_both_jobs(commands, env=None):
    for result, first, others in zip(
        [jobs.finish(p) for p in [jobs.start(command, env) for command in commands]],
        (0, 2),
        ("range(2, 4)", "range(0, 2)"),
    ):
        for rank in (first, first + 1):
            line = f"{rank} {others} 6 ['mpi', 'mpi', 'torch', 'torch']"
            assert result.code == 0 and line in result.output, result.output


@pytest.mark.job
@pytest.mark.parametrize("delays", [(0, 2), (6, 0)])
def test_mpirun_joins_torchrun_in_either_order(tmp_path, delays):
    path, address = jobs.script(tmp_path, JOB), f"localhost:{jobs.free_ports(1)[0]}"
    check_both_jobs(
        [
            jobs.under_mpirun(2, path, "listen", address, delays[0], python=jobs.WARM),
            jobs.under_torchrun(2, path, "connect", address, delays[1], python=jobs.WARM),
        ]
    )


@pytest.mark.job
def test_jobs_on_two_hosts_need_only_the_address_and_the_secret(tmp_path, hosts):  # noqa: F811
    path, address = jobs.script(tmp_path, JOB), f"{ADDRESSES[0]}:29600"
    commands = [
        jobs.under_mpirun(2, path, "listen", address, 0, python=jobs.WARM),
        jobs.under_torchrun(2, path, "connect", address, 0, python=jobs.WARM),
    ]
    inside = [["ip", "netns", "exec", host, *command] for host, command in zip(hosts, commands)]
    check_both_jobs(inside, {"COMMLIB_SECRET": SECRET})


@pytest.mark.job
def test_a_trainer_stays_level_through_fifty_visitors():
    result = jobs.run([jobs.WARM, HERE / "visitors.py", 50], deadline=300)
    assert result.code == 0 and "all well" in result.output, result.output


@pytest.mark.ranks(3)
def test_timeouts_and_failures_leave_each_job_and_the_listener_working(comm):
    job = comm.split(comm.rank < 2)
    listener = job.listen("127.0.0.1:0", max_message_bytes=1 << 20) if comm.rank < 2 else None
    address = comm.broadcast(None if comm.rank else listener.address)
    if listener:
        assert listener.poll() is None
        with pytest.raises(commlib.CommTimeout, match="accept timed out after 0.1 s"):
            listener.accept(timeout=0.1)
    comm.barrier()
    if not listener:
        with pytest.raises(commlib.CommTimeout, match="has not called accept"):
            job.connect(address, timeout=0.2)
    comm.barrier()
    for fails in (True, False):
        both = listener.accept() if listener else job.connect(address)
        assert (both.device, both.local_rank) == (comm.device, comm.local_rank)
        if fails and listener:
            comm.send("joined", 2)
            with pytest.raises(commlib.PeerError, match="rank 2 raised KeyError") as raised:
                both.recv(2)
            assert (raised.value.rank, both.lost, job.all_reduce(1)) == (2, {2}, 2)
        elif fails:
            with pytest.raises(KeyError), both:
                comm.recv(0), comm.recv(1)
                raise KeyError
    assert both.split(0).all_gather(comm.rank) == [0, 1, 2]
    with pytest.raises(commlib.UsageError, match="max_message_bytes"):
        both.send(np.ones(1 << 20), 0)
    job.close()
    assert "closed" in repr(both) and comm.remote_ranks == range(0)
    if listener:
        with pytest.raises(commlib.UsageError, match="listener is closed"):
            listener.poll()


@pytest.mark.ranks(2)
def test_what_rank_0_cannot_do_is_raised_on_every_rank(comm, monkeypatch):
    monkeypatch.delenv("COMMLIB_SECRET", raising=False)
    with comm.listen("127.0.0.1:0") as listener:
        closed = listener.address
        for address, options, text in [
            (listener.address, {}, "cannot listen at .*in use"),
            ("0.0.0.0:0", {}, "needs a secret"),
            ("nowhere", {}, "host:port"),
            ("127.0.0.1:0", {"timout": 1}, "did you mean"),
            ("127.0.0.1:0", {"backend": "mpi"}, "through backend 'torch'"),
        ]:
            with pytest.raises(commlib.ConfigError, match=text):
                comm.listen(address, **options)
    with pytest.raises(commlib.CommTimeout, match="connect timed out .* nothing listens"):
        comm.connect(closed, timeout=0.2)
    assert comm.all_reduce(1) == 2


@pytest.fixture
def alone():
    with commlib.init("local", timeout=20) as first, commlib.init("local", timeout=20) as second:
        yield first, second


@pytest.mark.job
def test_strangers_are_refused_and_hold_nobody_up(alone, tmp_path):
    trainer, worker = alone
    listener = trainer.listen("127.0.0.1:0", secret=SECRET, trace=tmp_path)
    place = "127.0.0.1", int(listener.address.partition(":")[2])
    for wrong in ("guess", None):
        with pytest.raises(commlib.ConfigError, match="another secret") as raised:
            worker.connect(listener.address, secret=wrong)
        assert SECRET not in str(raised.value) and "guess" not in str(raised.value)
    silent = [socket.create_connection(place, 10) for _ in range(100)]
    for junk in (b"GET / HTTP/1.1\r\n", b"CMLJ\xff\xff", silent[0].recv(99) + bytes(36)):
        with socket.create_connection(place, 1.5) as garbled:
            garbled.recv(99), garbled.sendall(junk)
            assert garbled.makefile("rb").read() in (b"", bytes(33))
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(worker.connect, listener.address, secret=SECRET)
        with listener.accept() as both:
            both.send("welcome", 1)
            assert calling.result().recv(0) == "welcome"
    for connection in silent:
        with connection:
            assert len(connection.makefile("rb").read()) <= 22
    assert [SECRET in path.read_text() for path in tmp_path.iterdir()] == [False]


@pytest.mark.job
@pytest.mark.parametrize(
    ("greeting", "kind", "text"),
    [
        (b"SSH-2.0\r\n", commlib.ProtocolError, "not a commlib listener"),
        (b"CMLJ\x63\x00" + bytes(16), commlib.ProtocolError, "wire version 99"),
        (line.greeting() + b"\x01" + bytes(32), commlib.ConfigError, "another secret"),
        (b"", commlib.CommTimeout, "does not answer"),
    ],
    ids=["other service", "other version", "impostor", "silent"],
)
def test_a_caller_checks_the_listener_too(alone, greeting, kind, text):
    def serve():
        with server.accept()[0] as connection:
            connection.sendall(greeting)
            time.sleep(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve).start()
        with pytest.raises(kind, match=text):
            alone[0].connect(f"127.0.0.1:{server.getsockname()[1]}", secret=SECRET, timeout=0.5)
