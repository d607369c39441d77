"""Two hosts, as network namespaces joined by a virtual cable: working, and then with it cut."""

import sys
import time

import jobs
import pytest
from namespaces import ADDRESSES, hosts, ip  # noqa: F401

from commlib.start import mpirun

pytestmark = pytest.mark.job

SCRIPT = """
    import sys, time
    from pathlib import Path
    import commlib, numpy as np

    folder = Path(sys.argv[2])
    comm = commlib.init(sys.argv[1], timeout=60)
    peer, big = 1 - comm.rank, np.arange(2_000_000)
    assert (comm.sendrecv({"big": big}, peer, peer)["big"] == big).all()
    assert (comm.all_reduce(big) == 2 * big).all()
    comm.barrier()
    (folder / f"working{comm.rank}").touch()
    while not (folder / "cut").exists():
        time.sleep(0.01)
    try:
        comm.sendrecv(big, peer, peer, timeout=1)
    except commlib.CommTimeout as error:
        (folder / f"error{comm.rank}").write_text(str(error))
        raise
"""


def start(backend, hosts, arguments):  # noqa: F811
    python = jobs.WARM if backend == "torch" else sys.executable
    inside = [["ip", "netns", "exec", host, python, *arguments] for host in hosts]
    if backend == "torch":
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        env["GLOO_SOCKET_IFNAME"] = "cable"
        return [jobs.start(command, env | {"RANK": str(r)}) for r, command in enumerate(inside)]
    launcher = mpirun.command(1)[0]
    if "HYDRA" not in jobs.run([launcher, "--version"]).output:
        pytest.skip("only MPICH's launcher reaches ranks in other namespaces")
    two_hosts = ["-launcher", "fork", "-hosts", "localhost,127.0.0.1"]
    command = [launcher, *two_hosts, "-n", "1", *inside[0], ":", "-n", "1", *inside[1]]
    env = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "cable"}
    return [jobs.start(command, env | {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "cable"})]


@pytest.mark.parametrize("backend", ["mpi", "torch"])
def test_working_and_then_cut(backend, hosts, tmp_path, full_exit):  # noqa: F811
    processes = start(backend, hosts, [jobs.script(tmp_path, SCRIPT), backend, tmp_path])
    try:
        end = time.monotonic() + 90
        while len(list(tmp_path.glob("working*"))) < 2 and time.monotonic() < end:
            if any(process.poll() is not None for process in processes):
                break
            time.sleep(0.05)
        counter = ["cat", "/sys/class/net/cable/statistics/tx_bytes"]
        crossed = int(ip("netns", "exec", hosts[0], *counter))
        ip("-n", hosts[1], "link", "set", "cable", "down")
        (tmp_path / "cut").touch()
    finally:
        results = [jobs.finish(process, 60) for process in processes]
    assert crossed > 16_000_000 and all(result.code for result in results), results
    for rank in (0, 1):
        error = (tmp_path / f"error{rank}").read_text()
        assert f"rank {rank} <- rank {1 - rank}, tag 0: sendrecv timed out after 1 s" in error
