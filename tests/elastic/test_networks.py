"""init, listen, connect and shrink on the networks that people have."""

import os
import shutil
from pathlib import Path

import jobs
import pytest

from commlib_backends.torch_distributed.interfaces import Offer, choose

WORKING = [
    "own_name_is_loopback",
    "pods",
    "ipv6_only",
    "wrong_interface",
    "loopback_to_several_hosts",
]
OTHERS = [
    "several_interfaces",
    "hopeless_addresses",
    "firewall",
    "second_host_is_cut_off",
    "hosts_that_cannot_be_dialled",
    "forwarded_port",
    "firewall_comes_before_shrink",
]


def run(*arguments):
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    result = jobs.run(
        [jobs.WARM, Path(__file__).with_name("networks.py"), *arguments], deadline=240
    )
    if result.code == 77:
        pytest.skip("needs the right to make namespaces")
    assert result.code == 0 and "all well" in result.output, result.output
    return result.output


@pytest.mark.job
@pytest.mark.parametrize("network", WORKING + OTHERS)
def test_jobs_meet_or_say_what_is_in_the_way(network):
    run(network)


@pytest.mark.job
@pytest.mark.parametrize("network", WORKING if os.environ.get("SOAK") else WORKING[:1])
def test_the_examples_trainer_updates_its_server(network):
    assert run(network, "examples").count("from one process") == 2


def offers(*hosts, named=0):
    return [Offer(n, [(h, 1) for h in each.split()], named) for n, each in enumerate(hosts)]


@pytest.mark.parametrize(
    ("given", "blocked", "chosen"),
    [
        (offers("10.0.0.1 10.1.0.1", "10.0.0.2"), [], ["10.0.0.1", "10.0.0.2"]),
        (offers("10.1.0.1 10.0.0.1", "10.0.0.2"), [(1, 0, "10.1.0.1")], ["10.0.0.1", "10.0.0.2"]),
        (offers("10.0.0.1 fd00::1", "fd00::2"), [], ["fd00::1", "fd00::2"]),
        (offers("10.0.0.1", "fd00::2"), [], None),
        (offers("10.0.0.1", ""), [], None),
        # Behind NAT, a host can take part only if gloo has it dial.
        (offers("10.0.0.1", "172.17.0.2"), [(0, 1, "172.17.0.2")], ["10.0.0.1", "172.17.0.2"]),
        (offers("192.168.0.1", "172.17.0.2"), [(0, 1, "172.17.0.2")], None),
        (offers("10.0.0.1", "10.0.0.2"), [(0, 1, "10.0.0.2"), (1, 0, "10.0.0.1")], None),
        (
            offers("10.0.0.1 10.1.0.1", "10.0.0.2 10.1.0.2", named=2),
            [(0, 1, "10.1.0.2")],
            ["10.0.0.1", "10.0.0.2"],
        ),
    ],
)
def test_the_choice_of_addresses(given, blocked, chosen):
    choice = choose(given, dict.fromkeys(blocked, "no answer"), 8)
    assert choice == (chosen and [[host] for host in chosen])
