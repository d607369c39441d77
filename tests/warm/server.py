"""server.py LISTENER COMMAND: imports the slow packages, and forks for each client."""

import atexit
import ctypes
import fcntl
import gc
import importlib
import marshal
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from types import ModuleType

# Never commlib: each process must find it, and start it, by itself.
SLOW = [
    "numpy.random",
    "ml_dtypes",
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
    "transformers.models.gpt2.modeling_gpt2",
]
HOLDS_PROCESS_GROUPS = "torch.distributed.distributed_c10d"


def search_path():
    return [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]


def next_client(listener):
    """Forks for each client, and returns its connection in the fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def watch(client, pid):
    """Tells the client how the process has ended, or kills it once the client is gone."""
    with suppress(OSError):
        client.sendall(b"%d\n" % pid)
        if client not in select.select([client, os.pidfd_open(pid)], [], [])[0]:
            client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    os.kill(pid, signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)


def enter_namespaces(pid):
    for kind in ("net", "mnt"):
        if not os.path.samefile(path := f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
            with open(path) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def take_over(client):
    """Returns the client's arguments, in a process with its files, variables and folder."""
    received = socket.recv_fds(client, 1, 250)[1]
    with client.makefile("rb") as request:
        arguments, safe_path, env, folder, numbers, caller = marshal.load(request)
    enter_namespaces(caller)
    os.setsid()
    if pid := os.fork():
        watch(client, pid)
    client.close()
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(aside, numbers):
        os.dup2(file, number)
        os.close(file)
    installed = [path for path in sys.path if path not in search_path()]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    first = {"-c": "", "-m": folder}.get(arguments[0], os.path.realpath(f"{arguments[0]}/.."))
    sys.path[:] = [first] * (not safe_path) + search_path() + installed
    importlib.invalidate_caches()
    tempfile.tempdir = None
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    return arguments


def spare_at_exit(names):
    """Keeps Python from taking these modules apart, which takes longer than a short job."""
    spared = [sys.modules.pop(name, None) for name in names]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(spared))


def run(first, *rest):
    main = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], vars(main))
    else:
        sys.argv, main.__file__ = [first, *rest], os.path.abspath(first)
        with open(first, "rb") as source:
            code = compile(source.read(), main.__file__, "exec")
        exec(code, vars(main))


gc.disable()
atexit.register(spare_at_exit, imported := [])  # first, so that it runs last
for name in SLOW:
    importlib.import_module(name)
imported += set(sys.modules) - {"__main__", HOLDS_PROCESS_GROUPS}
imported[:] = [name for name in imported if name.split(".")[0] not in sys.stdlib_module_names]
gc.freeze()  # or each fork copies every page, and spends its exit collecting
gc.enable()
sys.executable = sys.argv[2]  # so that a launcher's ranks are forks too
multiprocessing.set_executable(sys.executable)
arguments = take_over(next_client(socket.socket(fileno=int(sys.argv[1]))))
if not os.environ.get("WARM_FULL_EXIT"):
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # which gets the exit code, ahead of torch's C++ destructors
run(*arguments)
