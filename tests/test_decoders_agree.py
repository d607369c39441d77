"""The kernel's decoder of plain trees against `commlib.trees`. scripts/fuzz runs this too."""

import os

import jobs
import pytest

COUNT = int(os.environ.get("FUZZ_INPUTS", 5000))


@pytest.mark.job
def test_both_accept_the_same_frames_and_give_the_same_messages():
    command = [jobs.WARM, jobs.ROOT / "tests/decode_damaged.py", COUNT]
    result = jobs.run(command, deadline=120 + COUNT / 50)
    assert result.code == 0, result.output[-9000:]
    by_kernel, by_trees, refused = map(int, result.output.split()[-3:])
    assert min(by_kernel, by_trees, refused) > COUNT / 20
