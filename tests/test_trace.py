"""Trace files, `commlib trace` and `comm.stats()`."""

import json
import sys
import time

import jobs
import numpy as np
import pytest

import commlib
from commlib.cli.trace import trace
from commlib.testing import run_ranks

HOSTS = ["local", "mpi", "torch"]


def calls(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] in "Xb"]


def report(capsys, folder, **options):
    """The lines under each heading, less their times."""
    trace(folder, **options)
    intro, *lists = capsys.readouterr().out.split("\n\n")
    return intro, *(
        sorted(line.strip().partition(", begun")[0] for line in text.splitlines()[1:])
        for text in lists
    )


@pytest.mark.ranks(2, backends=HOSTS)
def test_a_trace_holds_each_call(comm, tmp_path):
    before, peer = time.time() * 1e6, 1 - comm.rank
    with commlib.init(comm.backend, trace=tmp_path) as traced:
        for _ in range(2):
            traced.send(np.zeros((2, 3), np.float32), peer, tag=5)
            traced.recv(peer, tag=5)
        request = traced.isend({"big": np.zeros(1 << 17), "step": 1}, peer)
        traced.recv_any()
        request.wait()
        traced.all_reduce(np.ones(3))
        with pytest.raises(commlib.CommTimeout):
            traced.recv(peer, tag=9, timeout=0.01)
        (path,) = tmp_path.glob(f"*-rank{comm.rank}.json")
        assert calls(path)[-1]["args"]["status"] == "timeout"  # on disk before any close
        traced.barrier()
    events = sorted(calls(path), key=lambda event: event["ts"])
    small, big = ["float32[2, 3]"], ["float64[131072]"]
    assert [(e["name"], *map(e["args"].get, ("peer", "tag", "shapes"))) for e in events] == [
        *[("send", peer, 5, small), ("recv", peer, 5, small)] * 2,
        ("isend", peer, 0, big),
        ("recv_any", peer, 0, big),
        ("all_reduce", None, None, None),
        ("recv", peer, 9, None),
        ("barrier", None, None, None),
    ]
    assert all(e["pid"] == comm.rank and before <= e["ts"] <= time.time() * 1e6 for e in events)
    assert events[-2]["dur"] >= 10_000
    # Perfetto reports an import error for an event that has no thread.
    assert all("tid" in event for event in json.loads(path.read_text()) if event["ph"] != "M")


@pytest.mark.ranks(2, backends=HOSTS)
def test_stats_count_messages_bytes_and_waiting(comm):
    assert comm.stats() == commlib.Stats(0, 0, 0, 0, 0.0)
    small, large = np.zeros(10, np.float32), np.zeros(1 << 17)
    messages = [small, small, small, large, {"a": small, "b": [large], "step": 1}]
    total = 6 * small.nbytes + 2 * large.nbytes
    channel = comm.recv_channel(0) if comm.rank else comm.send_channel(1, like=small)
    first = comm.stats()
    for message in messages:
        comm.recv(0) if comm.rank else comm.send(message, 1)
    for _ in range(2):
        channel.recv() if comm.rank else channel.send(small)
    last = comm.stats()
    names = ("messages_sent", "bytes_sent", "messages_received", "bytes_received")
    counts = [getattr(last, name) - getattr(first, name) for name in names]
    assert counts == ([0, 0, 7, total] if comm.rank else [7, total, 0, 0])

    # Rank 1 replies 0.2 s after it is asked, so rank 0 must wait about that long.
    if comm.rank == 0:
        start = time.monotonic()
        comm.send(small, 1)
        comm.recv(1)
        waited = comm.stats().wait_seconds - last.wait_seconds
        assert 0.1 < waited <= time.monotonic() - start
    else:
        comm.recv(0)
        time.sleep(0.2)
        comm.send(small, 0)


def test_a_folder_that_cannot_be_written_is_refused():
    with pytest.raises(commlib.ConfigError, match="must be a folder to write in"):
        run_ranks(lambda comm: None, 1, trace=__file__)


def test_only_unmatched_calls_are_listed(tmp_path, capsys):
    def job(comm):
        pair = comm.split(0 if comm.rank else None)
        if comm.rank == 0:
            for length in (1, 2):
                comm.send(np.zeros(length), 1, tag=1)
            comm.send("for anyone", 2)
        elif comm.rank == 1:
            comm.recv(0, tag=1)
            comm.probe(0, tag=1)  # which takes nothing
            with pytest.raises(commlib.CommTimeout):
                comm.recv(2, tag=3, timeout=0.01)  # tried again below
            with pytest.raises(commlib.CommTimeout):
                comm.recv_any(tag=4, timeout=0.01)
            pair.send(np.zeros(5), 1)
            comm.send_channel(2, like=np.zeros(1)).send(np.ones(1))
        else:
            comm.recv_any()
            comm.recv_channel(1).recv()
        comm.barrier()
        if comm.rank == 2:
            comm.send(None, 1, tag=3)
        elif comm.rank == 1:
            comm.recv(2, tag=3)
        comm.barrier()

    run_ranks(job, 3, trace=tmp_path, deadline=60)
    intro, sends, receives, others = report(capsys, tmp_path)
    assert "Merged 3 ranks" in intro and "killed" not in intro
    assert sends[0] == "rank 0 -> rank 1, tag 1: send, float64[2]"
    assert sends[1].startswith("rank 1 -> rank 2, tag 0, in group ") and len(sends) == 2
    assert receives == ["rank 1 <- any rank, tag 4: recv_any timed out"]
    assert others == []

    ranks = list(tmp_path.glob("*-rank*.json"))
    (merged,) = set(tmp_path.iterdir()) - set(ranks)
    events = json.loads(merged.read_text())["traceEvents"]
    assert len(events) == sum(len(json.loads(path.read_text())) for path in ranks)
    assert min(event["ts"] for event in events if event["ph"] != "M") == 0
    assert {e["args"]["name"] for e in events if e["ph"] == "M"} == {"rank 0", "rank 1", "rank 2"}


def test_the_newest_job_is_chosen_and_a_torn_file_is_read(tmp_path, capsys):
    def job(comm):
        if comm.rank == 0:
            comm.send(1, 1, tag=8)
        comm.barrier()

    run_ranks(job, 2, trace=tmp_path, deadline=60)
    (path,) = tmp_path.glob("*-rank0.json")
    path.write_bytes(path.read_bytes()[:-20])
    run_ranks(lambda comm: comm.barrier(), 2, trace=tmp_path, deadline=60)
    name = path.name.removesuffix("-rank0.json")
    intro, sends, *_ = report(capsys, tmp_path, job=name)
    assert "Rank 0 was killed" in intro
    assert sends == ["rank 0 -> rank 1, tag 8: send"]
    for old in tmp_path.glob(f"{name}-*"):
        old.rename(tmp_path / old.name.replace(name, "20200101-000000-ffff"))
    intro, sends, *_ = report(capsys, tmp_path)
    assert "--job: 20200101-000000-ffff" in intro and sends == []


@pytest.mark.job
def test_a_killed_job_shows_its_wrong_tag(tmp_path, capsys):
    script = jobs.script(
        tmp_path,
        """
        import os, pathlib, signal, threading, time
        import commlib, numpy as np
        def kill_once_both_wait():
            files = lambda: pathlib.Path("traces").iterdir()
            while sum("pending" in path.read_text() for path in files()) < 2:
                time.sleep(0.05)
            os.kill(int(pathlib.Path("pid").read_text()), signal.SIGSTOP)  # or it may see the end
            os.kill(os.getpid(), 9)
        comm = commlib.init(trace="traces")
        if comm.rank == 0:
            comm.send(np.zeros((4, 2), np.int8), 1, tag=1)
            threading.Thread(target=kill_once_both_wait).start()
            comm.barrier()
        else:
            pathlib.Path("pid").write_text(str(os.getpid()))
            comm.recv(0, tag=2)
        """,
    )
    assert jobs.run([sys.executable, "-m", "commlib", "run", script], cwd=tmp_path).code == 137
    intro, sends, receives, others = report(capsys, tmp_path / "traces")
    assert "Rank 0 was killed" in intro
    assert sends == ["rank 0 -> rank 1, tag 1: send, int8[4, 2]"]
    assert receives == ["rank 1 <- rank 0, tag 2: recv still waiting"]
    assert others == ["rank 0: barrier still waiting"]


def test_a_trace_from_the_first_release_still_opens(tmp_path, capsys):
    """Never update the sample."""
    _, sends, receives, _ = report(
        capsys, jobs.ROOT / "tests/samples", output=tmp_path / "all.json"
    )
    assert sends == ["rank 0 -> rank 1, tag 1: isend, int8[2]"]
    assert receives == ["rank 1 <- rank 0, tag 2: recv timed out"]
