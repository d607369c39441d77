"""The peers on torch.distributed, with gloo."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed

from commlib import Communicator
from commlib.cli.bench import peers
from commlib.cli.bench.messages import leaves
from commlib.cli.bench.peers import Peers, Way

dist: Any = torch.distributed  # much of it has no annotations


@contextmanager
def connected(comm: Communicator) -> Iterator[GlooPeers]:
    """Starts torch's default group, the same way under every launcher."""
    hosts = comm.all_gather(socket.gethostname())
    with tempfile.TemporaryDirectory() as folder:
        if len(set(hosts)) == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            store = dist.FileStore(comm.all_gather(folder)[0] + "/store", comm.world_size)
        elif comm.rank == 0:
            store = dist.TCPStore(hosts[0], 0, is_master=True, wait_for_workers=False)
            comm.broadcast(store.port)
        else:
            store = dist.TCPStore(hosts[0], comm.broadcast())
        dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.world_size)
        yield GlooPeers()
        dist.destroy_process_group()
        del store
        comm.barrier()  # the store's file must outlast its last user


class GlooPeers(Peers):
    def __init__(self) -> None:
        self._peer = dist.get_rank() ^ 1

    def native(self, message: Any) -> Any:
        if isinstance(message, dict):
            tensors = {id(leaf): torch.as_tensor(leaf) for leaf in leaves(message)}
            return {key: tensors[id(leaf)] for key, leaf in message.items()}
        return torch.as_tensor(message)

    def tensordict(self, message: Any, out: Any) -> dict[str, Way]:
        """Its receiver must know the keys and shapes, as a raw one does."""
        if find_spec("tensordict") is None:
            return {}
        kind = import_module("tensordict").TensorDict
        source, target, peer = kind(message), kind(out), self._peer
        way = Way(lambda _: source.send(peer), lambda: (target.recv(peer), out)[1])
        return {peers.TENSORDICT: way}

    def _each(self, call: Any, tensors: Any) -> None:
        for tensor in tensors:
            call(tensor, self._peer)

    def _at_once(self, post: Any, tensors: Any) -> None:
        for work in [post(tensor, self._peer) for tensor in tensors]:
            work.wait()

    def _filled(self, tensor: Any) -> Any:
        dist.recv(tensor, self._peer)
        return tensor

    def raw(self, message: Any, out: Any) -> dict[str, Way]:
        sources, targets = leaves(message), leaves(out)

        def tree_way(move: Any, send: Any, recv: Any) -> Way:
            return Way(lambda _: move(send, sources), lambda: move(recv, targets) or out)

        if isinstance(message, dict):
            return {
                peers.ONE_EACH: tree_way(self._each, dist.send, dist.recv),
                peers.AT_ONCE: tree_way(self._at_once, dist.isend, dist.irecv),
            }
        raw = Way(lambda x: dist.send(x, self._peer), lambda: self._filled(out))
        fresh = Way(raw.send, lambda: self._filled(torch.empty_like(out)))
        return {peers.RAW: raw, peers.FRESH: fresh}

    def shape_free(self, message: Any) -> dict[str, Way]:
        def recv_object() -> Any:
            box = [None]
            dist.recv_object_list(box, self._peer)
            return box[0]

        objects = Way(lambda x: dist.send_object_list([x], self._peer), recv_object)
        if isinstance(message, dict):
            return {"send_object_list": objects, peers.HEADER: self._pickled_header()}
        return {"send_object_list": objects, peers.HANDSHAKE: self._handshake()}

    def _counted(self, dtype: torch.dtype) -> Any:
        """A length, and then that many values."""
        length = int(self._filled(torch.empty(1, dtype=torch.int64)))
        return self._filled(torch.empty(length, dtype=dtype))

    def _handshake(self) -> Way:
        def send(x: Any) -> None:
            self._at_once(dist.isend, [torch.tensor([x.ndim]), torch.tensor(x.shape), x])

        return Way(send, lambda: self._filled(torch.empty(self._counted(torch.int64).tolist())))

    def _pickled_header(self) -> Way:
        def send(tree: Any) -> None:
            pickled = pickle.dumps([(key, tuple(x.shape), x.dtype) for key, x in tree.items()])
            header = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
            self._at_once(dist.isend, [torch.tensor([len(header)]), header, *tree.values()])

        def recv() -> Any:
            header = pickle.loads(self._counted(torch.uint8).numpy())
            tree = {key: torch.empty(shape, dtype=dtype) for key, shape, dtype in header}
            self._at_once(dist.irecv, tree.values())
            return tree

        return Way(send, recv)

    def all_reduce(self) -> Callable[[Any], object]:
        return lambda x: dist.all_reduce(x)

    def all_gathers(self) -> dict[str, Callable[[Any], Any]]:
        def gather(x: Any) -> Any:
            gathered = [None] * dist.get_world_size()
            dist.all_gather_object(gathered, x)
            return gathered

        return {peers.GATHER_OBJECT: gather}

    def broadcast(self) -> Callable[[Any], object]:
        return lambda x: dist.broadcast(x, 0)
