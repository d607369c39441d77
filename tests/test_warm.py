"""A job must not pass merely because the stand-in for `python` loses how it ends."""

import signal
import sys

import jobs
import pytest

pytestmark = pytest.mark.job

SHOW = "import os, sys; print(__name__, sys.argv, sys.path[:2], os.getcwd(), os.environ['COLOUR'])"


@pytest.mark.parametrize(
    "arguments",
    [
        ["job.py", "a b", ""],
        ["-P", "-u", "job.py"],
        ["-m", "job", "-c"],
        ["-S", "job.py"],
        ["-c", SHOW, "x"],
        ["-c", "import atexit; atexit.register(print, 'last'); exit(7)"],
        ["-c", "import sys; sys.excepthook = lambda kind, *_: print(kind); 1 / 0"],
        ["-c", "import os; os.kill(os.getpid(), 9)"],
    ],
    ids=lambda arguments: " ".join(arguments)[-20:],
)
def test_it_does_what_python_does(tmp_path, arguments):
    jobs.script(tmp_path, SHOW)
    env = {"COLOUR": "red", "PYTHONPATH": "/first:/second"}
    warm, cold = (jobs.run([py, *arguments], env, tmp_path) for py in (jobs.WARM, sys.executable))
    assert warm == cold


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_process(number):
    process = jobs.start([jobs.WARM, "-c", "import time; print('ready'); time.sleep(100)"])
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    assert jobs.finish(process, 30).code == -number  # which waits for its output to close
