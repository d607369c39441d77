"""Unix sockets between the ranks of one NCCL communicator, with a queue per (peer, topic)."""

import select
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress

_HEAD = struct.Struct("=cQ")
_JOIN_SECONDS = 120


def _read(connection, nbytes):
    data = bytearray(nbytes)
    view = memoryview(data)
    while view:
        if not (count := connection.recv_into(view)):
            raise ConnectionError
        view = view[count:]
    return data


class Mesh:
    def __init__(self, name, rank, size):
        self.changed = threading.Condition()
        self.inbox = defaultdict(deque)
        self.gone = set()
        self._connections = {}
        self._sending = defaultdict(threading.Lock)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}-{rank}")
            listener.listen(size)
            listener.settimeout(_JOIN_SECONDS)
            for peer in range(rank):
                self._connections[peer] = connection = self._connect(f"\0{name}-{peer}")
                connection.sendall(bytes([rank]))
            for _ in range(rank + 1, size):
                connection, _ = listener.accept()
                self._connections[_read(connection, 1)[0]] = connection
        self._reader = threading.Thread(target=self._read_all, name="standin-nccl", daemon=True)
        self._reader.start()

    @staticmethod
    def _connect(address):
        end = time.monotonic() + _JOIN_SECONDS
        connection = socket.socket(socket.AF_UNIX)
        while connection.connect_ex(address):
            if time.monotonic() > end:
                connection.close()
                raise TimeoutError("a rank never joined the communicator")
            time.sleep(0.0005)
        return connection

    def _read_all(self):
        poll = select.poll()
        peers = {connection.fileno(): peer for peer, connection in self._connections.items()}
        for descriptor in peers:
            poll.register(descriptor, select.POLLIN)
        while len(self.gone) < len(peers):
            for descriptor, _ in poll.poll():
                peer = peers[descriptor]
                try:
                    topic, nbytes = _HEAD.unpack(_read(self._connections[peer], _HEAD.size))
                    data = _read(self._connections[peer], nbytes)
                except OSError:
                    poll.unregister(descriptor)
                    data = None
                with self.changed:
                    if data is None:
                        self.gone.add(peer)
                    else:
                        self.inbox[peer, topic].append(data)
                    self.changed.notify_all()

    def tell(self, peer, topic, data=b""):
        with self._sending[peer], suppress(OSError):  # the reader notes that the peer is gone
            self._connections[peer].sendall(_HEAD.pack(topic, len(data)) + bytes(data))

    def close(self):
        for connection in self._connections.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        for connection in self._connections.values():
            connection.close()
