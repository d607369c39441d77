"""The compiled decoder against its Python source. scripts/fuzz runs this under AddressSanitizer."""

import os
import sys

import jobs
import pytest

import commlib

COUNT = int(os.environ.get("FUZZ_INPUTS", 10_000))


@pytest.mark.job
@pytest.mark.skipif(commlib.compiled.IN_USE != "compiled", reason="needs the compiled engine")
def test_both_accept_the_same_frames_and_give_the_same_messages():
    command = [sys.executable, "-W", "ignore", jobs.ROOT / "tests/decode_damaged.py", COUNT]
    started = [jobs.start(command, {"COMMLIB_COMPILED": flag}) for flag in "10"]
    compiled, source = (jobs.finish(process, 120 + COUNT / 100) for process in started)
    assert compiled.code == source.code == 0, compiled.output[-9000:] + source.output[-9000:]
    pairs = list(zip(compiled.output.split(), source.output.split(), strict=True))
    assert [number for number, (a, b) in enumerate(pairs) if a != b] == []
    assert COUNT / 10 < pairs.count(("refused", "refused")) < 0.9 * COUNT == 0.9 * len(pairs)
