"""A failed allocation never crashes, hangs or loses a message. At worst the communicator fails."""

from pathlib import Path

import jobs
import pytest

SWEEP = Path(__file__).parent / "allocation_sweep.py"
CALLS = {
    "receives": ["recv", "recv-out", "recv-large-out", "recv_any", "irecv", "wait"],
    "sends": ["send", "send-large", "isend", "sendrecv"],
    "reductions": ["all_reduce", "all_reduce-large"],
}


@pytest.mark.job
@pytest.mark.parametrize("kind", CALLS)
def test_each_allocation_fails_in_turn(kind):
    if not hasattr(pytest.importorskip("_testcapi"), "set_nomemory"):
        pytest.skip("needs _testcapi.set_nomemory")
    result = jobs.run(jobs.under_mpirun(2, "-X", "faulthandler", SWEEP, *CALLS[kind]), deadline=90)
    assert result.code == 0, result.output
    counts = [line.split()[2:] for line in result.output.splitlines() if line.startswith("swept")]
    assert len(counts) == 2 * len(CALLS[kind]), result.output
    assert all(int(harmless) + int(failed) >= 3 for harmless, failed in counts), result.output
