"""Runs `commlib bench` between two network namespaces, with MPI and gloo on TCP.

python benchmarks/hosts.py --backend mpi --json tcp.json

It needs root, the `ip` command and MPICH. Other options go to `commlib bench`. The namespaces are
joined by a virtual cable, so the figures hold the cost of TCP, but no real network's delay.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from commlib.cli.bench import record, tables
from commlib.start import mpirun

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
ON_THE_CABLE = {
    "MPIR_CVAR_NOLOCAL": "1",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "cable",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "cable",
    "GLOO_SOCKET_IFNAME": "cable",
    "MASTER_ADDR": ADDRESSES[0],
    "MASTER_PORT": "29500",
}


def ip(*arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments], text=True)


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Gives the names of two new namespaces, each with its end of the device "cable"."""
    names = [f"commlib-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "del", name)
        ip("-n", names[0], *f"link add cable type veth peer cable netns {names[1]}".split())
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "addr", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        # UCX passes over a device that has no carrier yet.
        while not all("state UP" in ip("-n", name, "link", "show", "cable") for name in names):
            time.sleep(0.05)
        yield names


def measure(options: list[str]) -> tuple[record.Record, int]:
    """Gives the results, and the bytes that rank 0 put on the cable."""
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        bench = [sys.executable, "-m", "commlib", "bench", *options, "--no-shared-memory"]
        first, second = (
            ["-n", "1", "ip", "netns", "exec", host, *bench, "--json", str(path)] for host in hosts
        )
        launcher = [mpirun.command(1)[0], "-launcher", "fork", "-hosts", "localhost,127.0.0.1"]
        subprocess.run(
            [*launcher, *first, ":", *second],
            env=mpirun.environment() | ON_THE_CABLE,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        sent = ip("netns", "exec", hosts[0], "cat", "/sys/class/net/cable/statistics/tx_bytes")
        return record.load(path), int(sent)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--json", type=Path, help="save the results here")
    own, others = parser.parse_known_args()
    results, sent = measure(others)
    results.hardware["network"] = f"TCP between namespaces ({sent / 2**20:,.0f} MiB from rank 0)"
    if own.json:
        record.save(results, own.json)
    print(tables.markdown(results))


if __name__ == "__main__":
    main()
