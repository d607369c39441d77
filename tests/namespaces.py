"""Two hosts, as network namespaces joined by a virtual cable."""

import os
import shutil
import subprocess
import time

import pytest

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    names = [f"commlib-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs the ip command, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], *f"link add cable type veth peer cable netns {names[1]}".split())
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "addr", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        end = time.monotonic() + 10  # UCX passes over a device that has no carrier yet
        while not all("state UP" in ip("-n", name, "link", "show", "cable") for name in names):
            assert time.monotonic() < end
            time.sleep(0.05)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name])
