"""Real jobs whose ranks are killed, frozen or cut off at a random moment. SOAK=1 runs 102."""

import os
from pathlib import Path

import jobs
import pytest
from namespaces import hosts  # noqa: F401

pytestmark = pytest.mark.job
ROUNDS = range(17 if os.environ.get("SOAK") else 1)  # of six seeds, one for each kind of fault


def check(first, last, *namespaces):
    script = Path(__file__).with_name("feed_chaos.py")
    result = jobs.run([jobs.WARM, script, first, last, *namespaces], deadline=240)
    assert result.code == 0 and result.output.count("survived") == last - first, result.output


@pytest.mark.parametrize("round", ROUNDS)
def test_a_rank_is_killed_or_frozen(round):
    check(6 * round, 6 * round + 4)


@pytest.mark.parametrize("round", ROUNDS)
def test_a_job_is_cut_off(round, hosts):  # noqa: F811
    check(6 * round + 4, 6 * round + 6, *hosts)
