"""A launcher that leaves the other ranks running when one ends: keep_going.py RANKS COMMAND..."""

from __future__ import annotations

import os
import socket
import subprocess
import sys

if __name__ == "__main__":
    _size, *_command = sys.argv[1:]
    with socket.create_server(("127.0.0.1", 0)) as _probe:
        _shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_probe.getsockname()[1])}
    _shared |= {**os.environ, **_shared, "WORLD_SIZE": _size, "LOCAL_WORLD_SIZE": _size}
    _ranks = [
        subprocess.Popen(_command, env=_shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(int(_size))
    ]
    sys.exit(max([abs(rank.wait()) for rank in _ranks]))
