"""client.py FOLDER ARGUMENT...: has a server in that folder do what `python ARGUMENT...` would."""

import marshal
import os
import signal
import socket
import sys

folder, *arguments = sys.argv[1:]
rest = arguments.copy()
while rest and rest[0] in ("-u", "-P"):
    del rest[0]
if not rest or (rest[0].startswith("-") and rest[0] not in ("-c", "-m")):
    os.execv(sys.executable, [sys.executable, *arguments])  # only a new interpreter has options

env = dict(os.environ)
rank = env.get("RANK") or env.get("PMI_RANK") or env.get("OMPI_COMM_WORLD_RANK")
if rank:
    env.setdefault("COMMLIB_JOB", str(os.getppid()))  # or commlib names the job after the parent
files = [int(n) for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")]
request = marshal.dumps((rest, "-P" in arguments, env, os.getcwd(), files, os.getpid()))

server = socket.socket(socket.AF_UNIX)
server.connect(f"{folder}/{'odd' if int(rank or os.getpid()) % 2 else 'even'}")
socket.send_fds(server, [b"."], files)
server.sendall(request)
answers = server.makefile()
pid = int(answers.readline())
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: os.kill(pid, number))
code = int(answers.readline())
if code < 0:
    if code != -signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
os._exit(code)
