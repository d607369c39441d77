"""The RL example, with the real model."""

import os
import re
import sys
from statistics import mean

import jobs
import pytest


@pytest.mark.job
@pytest.mark.skipif(not os.environ.get("SOAK"), reason="takes minutes; set SOAK=1")
def test_the_reward_rises_while_a_rollout_job_is_replaced():
    result = jobs.run([sys.executable, jobs.ROOT / "examples" / "grpo.py"], deadline=1800)
    assert result.code == 0, result.output
    rewards = list(map(float, re.findall(r"reward (\S+)", result.output)))
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.15, result.output
    after = result.output.partition("Killing")[2]
    assert "parallel (version" in after and "replacement (version" in after, result.output
