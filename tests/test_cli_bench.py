"""That the benchmark runs, checks its data and judges rightly. Its figures are not tested."""

import json
import statistics
import sys

import jobs
import numpy as np
import pytest

import commlib
from commlib.cli import main

pytestmark = pytest.mark.job

BENCH = ["-m", "commlib", "bench", "--seconds", "0.001"]

# A file as format 1 was first written. Never update it: old files must stay readable.
FORMAT_1 = """
{"format": 1, "date": "2026-12-25", "backend": "[/x]|$a_$", "launcher": "mpirun", "ranks": 2,
 "seconds_per_case": 2.0, "hardware": {"cpu": "Abacus"}, "versions": {"commlib": "0.1.0"},
 "results": [{"name": "1KiB", "title": "1 KiB round trip", "kind": "array", "nbytes": 1024,
   "timings": [
     {"name": "commlib", "role": "commlib", "seconds": [1e-5, 2e-5, 9e-5], "extra_bytes": 3145728},
     {"name": "raw", "role": "raw", "seconds": [1e-5, 1e-5, 1e-5], "extra_bytes": null}],
   "scores": [
     {"subject": "commlib", "against": "raw", "measure": "time", "value": 2, "must": 3, "aim": 1.5},
     {"subject": "commlib", "against": "pkl5", "measure": "speedup", "value": 20, "must": 15,
      "aim": 30},
     {"subject": "commlib", "against": null, "measure": "memory", "value": 3, "must": 2,
      "aim": null}]}]}
"""


@pytest.fixture
def bench(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["commlib", *BENCH[2:], *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return jobs.Result(ended.value.code, "".join(capsys.readouterr()))

    return call


def medians(path):
    return {
        result["name"]: {t["name"]: statistics.median(t["seconds"]) for t in result["timings"]}
        for result in json.loads(path.read_text())["results"]
    }


def test_it_starts_its_own_ranks_and_scores_the_medians(tmp_path):
    path = tmp_path / "new" / "mpi.json"
    cases = "1kib,tree,rate,all_reduce-*"
    result = jobs.run([sys.executable, *BENCH, "--only", cases, "--json", path])
    assert result.code == 0, result.output
    saved, times = json.loads(path.read_text()), medians(path)
    assert (saved["format"], saved["backend"], saved["ranks"]) == (1, "mpi", 2)
    assert saved["versions"]["numpy"] == np.__version__
    assert {"raw", "pickle", "pkl5", "three-message handshake"} < set(times["1KiB"])
    assert saved["shared_memory"]
    small, tree = times["1KiB"], times["tree"]
    scores = {
        (result["name"], score["subject"], score["against"].partition(":")[0]): score["value"]
        for result in saved["results"]
        for score in result["scores"]
    }
    best = min(small[name] for name in ("pickle", "pkl5", "three-message handshake"))
    assert scores["1KiB", "commlib", "raw"] == pytest.approx(small["commlib"] / small["raw"])
    assert scores["1KiB", "commlib", "best shape-free"] == pytest.approx(best / small["commlib"])
    assert scores["tree", "commlib", "pickle"] == pytest.approx(tree["commlib"] / tree["pickle"])
    large = next(result for result in saved["results"] if result["name"] == "all_reduce-16MiB")
    assert all(timing["extra_bytes"] is not None for timing in large["timings"])
    assert result.output.count("must reach") == 1


@pytest.mark.parametrize("backend", ["mpi", "torch"])
def test_a_tensor_is_held_against_raw_mpi_with_an_array(backend, tmp_path):
    path = tmp_path / "tensor.json"
    options = "--backend", backend, "--only", "tensor", "--json", path
    result = jobs.run(jobs.under_mpirun(2, *BENCH, *options, python=jobs.WARM))
    assert result.code == 0, result.output
    times, score = medians(path)["tensor"], json.loads(path.read_text())["results"][0]["scores"][0]
    assert (score["against"], score["must"]) == ("raw MPI", 1.1)
    assert score["value"] == pytest.approx(times["commlib"] / times["raw MPI"])


def test_it_runs_under_torchrun(tmp_path):
    path = tmp_path / "torch.json"
    options = "--only", "8B,all_gather", "--json", path
    result = jobs.run(jobs.under_torchrun(2, *BENCH, *options, python=jobs.WARM))
    assert result.code == 0, result.output
    times = medians(path)
    assert {"commlib", "raw", "send_object_list", "three-message handshake"} < set(times["8B"])
    assert set(times["all_gather"]) == {"commlib", "all_gather_object"}


def test_a_backend_with_no_peers_shows_commlib_alone(bench, tmp_path):
    path = tmp_path / "local.json"
    assert bench("--backend", "local", "--only", "8B", "--json", path).code == 0
    assert [name.partition(",")[0] for name in medians(path)["8B"]] == ["commlib"] * 4


def test_wrong_data_ends_the_run(bench, monkeypatch):
    recv = commlib.Communicator.recv

    def loses_the_data(self, src, out=None):
        message = recv(self, src)
        return message if out is None else out

    monkeypatch.setattr(commlib.Communicator, "recv", loses_the_data)
    with pytest.raises(commlib.CommError, match="'commlib, out=' delivered wrong data"):
        bench("--backend", "local", "--only", "8B")


def test_a_saved_file_is_shown_again(bench, tmp_path):
    path, plot = tmp_path / "old.json", tmp_path / "plot.svg"
    path.write_text(FORMAT_1)
    assert "[/x]|$a_$, 2 ranks under mpirun" in bench(path).output
    lines = bench(path, "--markdown", "--plot", plot).output.splitlines()
    for line in [
        r"### \[/x\]\|$a_$, 2 ranks under mpirun",
        "Met 2 of 3 goals, and 0 of 2 aims.",
        "| 1 KiB round trip | commlib | raw | 2.00x | 3x: met | 1.5x: missed |",
        "|  | commlib | pkl5 | 20.00x faster | 15x faster: met | 30x faster: missed |",
        "|  | commlib | (extra memory) | 3.00 MiB | 2 MiB: missed |  |",
        "| 1 KiB round trip | commlib | 20.0 µs | 15.0 to 55.0 | 3 | 3.0 MiB |",
    ]:
        assert line in lines
    assert "round trip time, relative to raw" in plot.read_text()
    path.write_text(FORMAT_1.replace('"format": 1', '"format": 2'))
    assert "it has format 2, and this commlib reads up to 1" in bench(path).output
