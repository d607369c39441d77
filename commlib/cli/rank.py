"""What a launcher starts for each rank of a `Job`. It imports only the standard library.

Launchers differ in how they label output, which exit code they keep, and what they leave running.
So a rank is three processes in one group, which talk to the job through files in its folder:

- The script. It reports its own exit code, since MPI_Finalize may wait for ever after `sys.exit`.
- Its parent, which reports the ends that the script cannot, such as a signal.
- A guard, which passes on the job's signals, and kills the group once the job is gone.
"""

from __future__ import annotations

import json
import os
import runpy
import signal
import sys
from types import ModuleType

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _report(folder: str, rank: int, code: int, blames_peer: bool = False) -> None:
    with open(f"{folder}/failures", "a") as failures:
        failures.write(json.dumps([rank, code, blames_peer]) + "\n")


def _guard(control: int) -> None:
    os.close(0)
    os.closerange(3, control)  # the launcher takes an open socket for a live rank
    os.closerange(control + 1, os.sysconf("SC_OPEN_MAX"))
    os.set_blocking(control, True)
    while order := os.read(control, 1):
        os.killpg(0, order[0])
    os.killpg(0, signal.SIGKILL)


def _become_script(folder: str, rank: int) -> None:
    """Returns only in the script's process."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    for stream in (1, 2):
        pipe = os.open(f"{folder}/{rank}.{stream}", os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(pipe, True)
        os.dup2(pipe, stream)
        os.close(pipe)
    script = os.fork()
    if script == 0:
        return
    stopped = []
    for number in _STOPS:
        signal.signal(number, lambda number, _: stopped.append(number))
    control = os.open(f"{folder}/{rank}.control", os.O_RDONLY | os.O_NONBLOCK)
    if os.fork() == 0:
        _guard(control)
    code = os.waitstatus_to_exitcode(os.waitpid(script, 0)[1])
    if code and not stopped:
        _report(folder, rank, code)
    os._exit(code if code >= 0 else 128 - code)


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


if __name__ == "__main__":
    _folder = sys.argv[1]
    _names = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
    _rank = next(int(os.environ[name]) for name in _names if name in os.environ)
    _become_script(_folder, _rank)
    _pid = os.getpid()
    with open(f"{_folder}/argv") as _file:
        sys.argv = json.load(_file)
    # Unlike run_path, this leaves the script as __main__ for its threads and exit handlers too.
    _main = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if sys.argv[0] == "-m":
            sys.path.insert(0, os.getcwd())
            vars(runpy)["_run_module_as_main"](sys.argv.pop(1))  # as `python -m` does
        else:
            _main.__file__ = os.path.abspath(sys.argv[0])
            sys.path.insert(0, os.path.dirname(os.path.realpath(_main.__file__)))
            with open(_main.__file__, "rb") as _source:
                _code = compile(_source.read(), _main.__file__, "exec", dont_inherit=True)
            exec(_code, vars(_main))
    except BaseException as _error:
        if _exit_code(_error) and os.getpid() == _pid:
            _peer_error = getattr(sys.modules.get("commlib"), "PeerError", ())
            _report(_folder, _rank, _exit_code(_error), isinstance(_error, _peer_error))
        assert _error.__traceback__ is not None
        _error.__traceback__ = _error.__traceback__.tb_next
        raise
