"""Hosts with their own name, /etc/hosts and network, as namespaces that end with this process."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from forks import fork

LIBC = ctypes.CDLL(None)
NEW_NETWORK, MAY_NOT = 0x40000000, 77  # the latter is an exit code


def shell(text, *prefix):
    subprocess.run([*prefix, "sh", "-ec", text], check=True)


def leave_the_real_network():
    """Moves this process to a network that has only a switch, for the hosts' cables."""
    if LIBC.unshare(NEW_NETWORK):
        sys.exit(MAY_NOT)
    shell("ip link add switch type bridge mcast_snooping 0; ip link set switch up")


class Host:
    def __init__(self, name, address, names=""):
        """`address` is that of eth0, and `names` are further lines of /etc/hosts."""
        command = ["unshare", "--net", "--mount", "--uts", "cat"]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        os.write(self._keeper.stdin.fileno(), b"?")
        assert self._keeper.stdout.read(1) == b"?"  # so the namespaces are there
        self.pid = self._keeper.pid
        shell(f"ip link add v{self.pid} type veth peer name eth0 netns {self.pid}")
        shell(f"ip link set v{self.pid} master switch up")
        with tempfile.NamedTemporaryFile("w") as file:
            Path(file.name).write_text(f"127.0.0.1 localhost\n{names}\n")
            self.do(f"mount --bind {file.name} /etc/hosts; mount --bind /dev/null /etc/resolv.conf")
        self.do(f"hostname {name}; ip link set lo up; ip link set eth0 up")
        self.do(f"ip addr add {address}{'/64 nodad' if ':' in address else '/24'} dev eth0")
        while "state UP" not in subprocess.getoutput(f"ip link show v{self.pid}"):
            time.sleep(0.05)

    def do(self, text):
        shell(text, "nsenter", "--target", str(self.pid), "--net", "--mount", "--uts")

    def add_private_network(self, name, address):
        """Adds an interface that leads nowhere."""
        self.do(f"ip link add {name} type veth peer name {name}x; ip link set {name}x up")
        self.do(f"ip addr add {address}/24 dev {name}; ip link set {name} up")

    def start(self, function, *arguments, **variables):
        """Runs a function in a process on this host."""

        def run():
            folder, names = os.getcwd(), ("net", "uts", "mnt")
            for space in [os.open(f"/proc/{self.pid}/ns/{name}", os.O_RDONLY) for name in names]:
                assert LIBC.setns(space, 0) == 0
            os.chdir(folder)
            os.environ.update({name: str(value) for name, value in variables.items()})
            try:
                function(*arguments)
            except Exception:
                traceback.print_exc()
                os._exit(1)

        return fork(run)


def all_succeed(*processes):
    for process in processes:
        process.join(100)
    assert not any(process.exitcode != 0 for process in processes), processes
