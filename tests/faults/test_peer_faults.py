"""Rank 1 of 3 goes wrong. The others must end, say why, and hand over no partial array."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.job

HERE = Path(__file__).parent
FAULTS = ["raise", "kill", "close", "exit", "stop"]
CASES = [
    (fault, phase)
    for phase in ("transfer", "collective", "start")
    for fault in FAULTS
    if (fault, phase) != ("close", "start")
]


def run_on_mpi(folders):
    def run(case):
        command = jobs.under_mpirun(3, HERE / "scenario.py", "mpi", *case, folders[case])
        try:
            result = jobs.run(command, deadline=60)
        except pytest.fail.Exception as hung:
            result = jobs.Result(0, str(hung))
        (folders[case] / "output").write_text(result.output)
        (folders[case] / "codes").write_text(json.dumps([result.code]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, CASES))


def run_on_torch(folders):
    listed = [
        [port, str(folder), ["torch", *case, str(folder)]]
        for port, (case, folder) in zip(jobs.free_ports(len(folders)), folders.items())
    ]
    command = [jobs.WARM, HERE / "forker.py", HERE / "scenario.py", json.dumps(listed)]
    result = jobs.run(command, deadline=300)
    assert result.code == 0, result.output


@pytest.fixture(scope="module", params=["mpi", "torch", "mpi apart", "torch apart"])
def outcomes(request, tmp_path_factory):
    """The jobs mostly wait, so several run at once."""
    folders = {case: tmp_path_factory.mktemp("-".join(case)) for case in CASES}
    backend, _, apart = request.param.partition(" ")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMMLIB_SHARED_MEMORY", str(not apart))
        patch.setenv("WARM_FULL_EXIT", apart)  # where gloo's threads are in mid-transfer
        (run_on_mpi if backend == "mpi" else run_on_torch)(folders)
    return backend, folders


@pytest.mark.parametrize(("fault", "phase"), CASES)
def test_the_others_end_and_name_the_rank(outcomes, fault, phase, record_property):
    backend, folders = outcomes
    folder = folders[fault, phase]
    output = (folder / "output").read_text()
    assert all(json.loads((folder / "codes").read_text())), output
    assert not (folder / "corrupt").exists()
    pids = [int(path.read_text() or 0) for path in folder.glob("pid*")]
    end = time.monotonic() + 5
    while any(map(jobs.is_running, pids)) and time.monotonic() < end:
        time.sleep(0.05)
    assert not any(map(jobs.is_running, pids))

    if backend == "mpi" and (fault == "kill" or phase == "start"):
        # mpirun ends the survivors, or the watchdog does, before they can raise.
        signs = {"raise": "the batch is missing", "kill": r"(?i)killed|signal 9"}
        assert re.search(signs.get(fault, r"Rank 1 never joined|process rank 1 with PID"), output)
        return
    last_sign_of_life = max(float(path.read_text()) for path in folder.glob("time*"))
    for rank in (0, 2):
        assert (folder / f"error{rank}").exists(), output
        error = json.loads((folder / f"error{rank}").read_text())
        seconds = error["time"] - last_sign_of_life
        record_property(f"seconds_on_rank_{rank}", round(seconds, 3))
        assert re.search(r"[Rr]ank 1\b", error["text"]), error
        if fault == "stop" or phase == "start":
            assert error["kind"] in ("CommTimeout", "PeerError")
            continue
        # That is long before the timeout of 60 s, and leaves room for a busy machine.
        assert error["kind"] == "PeerError" and seconds < 6, (error, seconds)
        expected = {
            "raise": "rank 1 raised KeyError: 'the batch is missing'",
            "kill": "rank 1 died",
            "close": "rank 1 closed",
            "exit": "rank 1 exited",
        }
        assert expected[fault] in error["text"]
