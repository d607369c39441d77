"""networks.py NAME [examples]: builds the network of that name, and has jobs meet on it.

With "examples", the jobs are fsdp_trainer.py and tp_server.py.
"""

import os
import runpy
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from forks import CONTEXT
from made_up_hosts import Host, all_succeed, leave_the_real_network
from typer.testing import CliRunner

import commlib
from commlib.cli.app import app

EXAMPLES = Path(__file__).parents[2] / "examples"
A, B, C = (f"10.77.0.{n}" for n in (1, 2, 3))
PROMPT = 5 + 5  # seconds that are promised, and as many for a busy machine
os.environ.update(COMMLIB_SECRET="open sesame", COMMLIB_TIMEOUT="60", COMMLIB_DEVICE="cpu")


def ranks(hosts, master, function, *arguments, port=29500, **variables):
    variables |= {"WORLD_SIZE": len(hosts), "MASTER_ADDR": master, "MASTER_PORT": port}
    return [host.start(function, *arguments, RANK=n, **variables) for n, host in enumerate(hosts)]


def exercise(comm):
    assert (comm.all_reduce(np.ones(500_000)) == comm.world_size).all()
    assert comm.all_to_all([comm.rank] * comm.world_size) == list(range(comm.world_size))


def train(address, told):
    with commlib.init() as comm, comm.listen(address) as listener:
        if comm.rank == 0:
            told.put(listener.address)
        exercise(listener.accept())


def serve(address):
    with commlib.init() as comm:
        exercise(comm.connect(address))


def example(name, *arguments):
    sys.argv, sys.path[0] = [name, *arguments], str(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def join(trainers, master, listen, servers, dial=None, advertised=None, **variables):
    """The servers dial `dial`, or else the listener's own `address`."""
    if sys.argv[2:]:
        arguments = "--tiny", "--servers=1", "--updates=2", f"--address={listen}:29600"
        # The trainer's own torch group goes by its host's name unless it is told better.
        variables = (
            {"GLOO_SOCKET_IFNAME": "eth0"} | variables if len({*trainers}) > 1 else variables
        )
        started = ranks(trainers, master, example, "fsdp_trainer.py", *arguments, **variables)
        server = partial(example, "tp_server.py", f"{dial or advertised}:29600")
    else:
        told = CONTEXT.Queue()
        started = ranks(trainers, master, train, f"{listen}:29600", told, **variables)
        address = told.get(timeout=60)
        assert address == f"{advertised}:29600", address
        server = partial(serve, f"{dial}:29600" if dial else address)
    all_succeed(*started, *ranks(servers, "localhost", server, port=29501))


def lose_a_rank(victim, address=None):
    given = {"address": address, "rank": int(os.environ["RANK"]), "world_size": 3}
    comm = commlib.init(on_peer_loss="isolate", **given if address else {})
    exercise(comm)
    if comm.rank == victim:
        comm.recv_any(), comm.recv_any()
        os._exit(0)
    comm.send("done", victim)
    with pytest.raises(commlib.PeerError):
        comm.recv(victim)
    exercise(comm.shrink())
    comm.close()


@contextmanager
def refused(text):
    start = time.monotonic()
    with pytest.raises(commlib.ConfigError, match=text):
        yield
    assert time.monotonic() - start < PROMPT


def doctor(address, code, *texts):
    result = CliRunner().invoke(app, ["doctor", address])
    assert result.exit_code == code and all(t in result.output for t in texts), result.output


def own_name_is_loopback():
    known = f"{A} trainer-0\n"
    a = Host("trainer-0", A, "127.0.1.1 trainer-0")
    b, c = (Host(n, ip, f"{known}127.0.1.1 {n}") for n, ip in (("trainer-1", B), ("server", C)))
    join([a, b], "trainer-0", "trainer-0", [c, c], "trainer-0", A)
    all_succeed(*ranks([a, b, c], "unused", lose_a_rank, 0, "trainer-0:29502"))


def pods():
    a, b, c = (Host(f"pod-{n}", ip, f"{ip} pod-{n}") for n, ip in enumerate((A, B, C)))
    join([a, b], A, "pod-0", [c], advertised=A)
    all_succeed(*ranks([a, b, c], A, lose_a_rank, 0, port=29502))


def ipv6_only():
    a, b, c = (Host(f"host-{n}", f"fd77::{n}") for n in (1, 2, 3))
    join([a, b], "fd77::1", "0.0.0.0", [c], advertised="[fd77::1]")
    all_succeed(*ranks([a, b, c], "fd77::1", lose_a_rank, 0, port=29502, GLOO_SOCKET_IFNAME="eth0"))


def wrong_interface():
    a, b = Host("a", A), Host("b", B)
    a.add_private_network("ib0", "10.1.0.1")
    for host in (a, b):
        host.add_private_network("docker0", "172.17.0.1")
    b.do(f"ip addr add fd77::2/64 dev eth0 nodad; ip route add default via {C}")  # a black hole
    join([a, a], "localhost", "0.0.0.0", [b], advertised=A, GLOO_SOCKET_IFNAME="ib0")
    all_succeed(*ranks([b, a, a], B, lose_a_rank, 0, port=29502, GLOO_SOCKET_IFNAME="docker0"))


def loopback_to_several_hosts():
    a, b = Host("a", A), Host("b", B)
    join([a, b], A, "[::]", [a], "127.0.0.1", A)


def several_interfaces():
    def work():
        with commlib.init() as comm:
            exercise(comm)
            used = os.popen("ss -Htn").read()
            assert comm.all_gather("10.78.0." in used) == [True, True], used

    a, b = Host("a", A), Host("b", B)
    a.do(f"ip link add eth1 type veth peer name eth1 netns {b.pid}")
    for number, host in enumerate((a, b), 1):
        host.do(f"ip addr add 10.78.0.{number}/24 dev eth1; ip link set eth1 up")
    time.sleep(1)
    all_succeed(*ranks([a, b], A, work, GLOO_SOCKET_IFNAME="eth0,eth1"))


def hopeless_addresses():
    def connect(address, text):
        with commlib.init("local") as comm, refused(text):
            comm.connect(address)

    def init(address, text):
        with refused(text):
            commlib.init(address=address, rank=1, world_size=2)

    def listen():
        with commlib.init("local") as comm:
            with refused(f"{B} is not among its addresses .{A}.*0.0.0.0"):
                comm.listen(f"{B}:29600")
            with refused("pod-1:29600, as that name does not resolve"):
                comm.listen("pod-1:29600")
            assert comm.listen("pod-0:29600").address == f"{A}:29600"
        doctor("pod-1:29600", 1, "does not resolve", "Give the IP address")
        doctor(f"{A}:29601", 1, f"nothing listens at {A}:29601")

    a = Host("pod-0", A)
    cases = [
        ("pod-1:29600", "pod-1:29600 does not resolve.*Give the IP address"),
        ("[fd77::1]:29600", rf"no route to \[fd77::1\]:29600.*It has {A}"),
    ]
    all_succeed(a.start(listen), *(a.start(f, *case) for f in (connect, init) for case in cases))


def keep_polling(address, over):
    with commlib.init() as comm, comm.listen(address) as listener:
        while not comm.all_reduce(over.is_set()):
            assert listener.poll() is None
            time.sleep(0.02)


def is_turned_away(trainers, listen, server, address, text, *findings):
    def call():
        with commlib.init("local") as comm:
            while CliRunner().invoke(app, ["doctor", address]).output.count("listener: ok") == 0:
                time.sleep(0.1)
            with refused(text):
                comm.connect(address)
        doctor(address, int(len(findings) > 0), *findings)

    over = CONTEXT.Event()
    started = ranks(trainers, A, keep_polling, listen, over)
    all_succeed(server.start(call))
    over.set()
    all_succeed(*started)


def firewall():
    a, b = Host("a", A), Host("b", B)
    a.do(f"ip rule add to {B} ipproto tcp sport 32768-60999 blackhole")
    text = rf"cannot reach {A}:\d+ .no answer.*further ports"
    is_turned_away([a], "0.0.0.0:29600", b, f"{A}:29600", text, f"this host cannot reach {A}:")


def second_host_is_cut_off():
    a, b, c = Host("a", A), Host("b", B), Host("c", C)
    c.do(f"ip route add prohibit {B}")
    text = rf"rank 1 cannot be reached from rank 2 at {B}:\d+.*no firewall"
    is_turned_away([a, b], "0.0.0.0:29600", c, f"{A}:29600", text)


def hosts_that_cannot_be_dialled():
    """As behind NAT. Of two ranks, the one with the higher address dials."""
    a, lower, higher = Host("a", B), Host("lower", A), Host("higher", C)
    # A connection that is being made has no port yet, and an answer has one.
    a.do("ip rule add priority 1 ipproto tcp sport 1-65534 lookup main")
    a.do("ip rule add priority 2 ipproto tcp prohibit")
    join([a], B, "0.0.0.0", [higher], advertised=B)
    text = rf"rank 1 cannot be reached from rank 0 at {A}:\d+.*NAT"
    is_turned_away([a], "0.0.0.0:29600", lower, f"{B}:29600", text, "this host's ports: broken")


def forwarded_port():
    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def forward():
        front = socket.create_server((C, 29600))
        while True:
            outer = front.accept()[0]
            with suppress(OSError):
                inner = socket.create_connection((A, 29600))
                for pair in (outer, inner), (inner, outer):
                    threading.Thread(target=pump, args=pair).start()
                continue
            outer.close()

    a, b, c = Host("a", A), Host("b", B), Host("gateway", C)
    c.start(forward)
    join([a], A, "0.0.0.0", [b], C, A)
    b.do(f"ip route add unreachable {A}")
    text = rf"cannot reach {C}:\d+ .* or {A}:\d+.*forwarded port is not enough"
    is_turned_away([a], "0.0.0.0:29600", b, f"{C}:29600", text, "further ports: broken")


def firewall_comes_before_shrink():
    def work():
        comm = commlib.init(on_peer_loss="isolate")
        comm.barrier()
        if comm.rank == 0:  # it allows only the connections that exist
            for port in {row.split()[3].rpartition(":")[2] for row in os.popen("ss -Htn")}:
                os.system(f"ip rule add priority 1 ipproto tcp sport {port} lookup main")
            os.system(f"ip rule add priority 2 to {B} ipproto tcp blackhole")
        comm.barrier()
        if comm.rank == 1:
            with refused(rf"rank 1 cannot reach {A}:\d+"):
                comm.shrink()
        else:
            with pytest.raises(commlib.PeerError, match="only ranks .0. are left"):
                comm.shrink()
        comm.close()

    all_succeed(*ranks([Host("a", A), Host("b", B)], A, work))


leave_the_real_network()
globals()[sys.argv[1]]()
print("all well")
