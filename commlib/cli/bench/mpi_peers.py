"""The peers on mpi4py.

mpi4py must ask each array for its memory, which is slow for a torch tensor. "raw" passes it
arrays; "prepared buffer" and the hand-written protocols pass memoryviews.
"""

from __future__ import annotations

import array
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from commlib.cli.bench import peers
from commlib.cli.bench.messages import leaves
from commlib.cli.bench.peers import Peers, Way


def _memory(leaf: Any) -> Any:
    return leaf.data if type(leaf) is np.ndarray else leaf.numpy().data


class MpiPeers(Peers):
    def __init__(self) -> None:
        self._world: Any = MPI.COMM_WORLD
        self._peer = self._world.Get_rank() ^ 1

    def raw(self, message: Any, out: Any) -> dict[str, Way]:
        if isinstance(message, dict):
            return self._raw_tree(message, out)
        send, recv, peer = self._world.Send, self._world.Recv, self._peer
        source, target, shape, dtype = _memory(message), _memory(out), out.shape, out.dtype
        ways = {
            peers.RAW: Way(lambda x: send(x, peer), lambda: recv(out, peer) or out),
            peers.PREPARED: Way(lambda _: send(source, peer), lambda: recv(target, peer) or out),
        }

        def recv_fresh() -> Any:
            fresh = np.empty(shape, dtype)
            recv(fresh, peer)
            return fresh

        if type(message) is np.ndarray:
            ways[peers.FRESH] = Way(ways[peers.RAW].send, recv_fresh)
        return ways

    def _raw_tree(self, message: Any, out: Any) -> dict[str, Way]:
        world, peer = self._world, self._peer
        sources, targets = ([_memory(leaf) for leaf in leaves(tree)] for tree in (message, out))

        def each(call: Any, buffers: list[Any]) -> Any:
            for buffer in buffers:
                call(buffer, peer)
            return out

        def at_once(post: Any, buffers: list[Any]) -> Any:
            MPI.Request.Waitall([post(buffer, peer) for buffer in buffers])
            return out

        return {
            peers.ONE_EACH: Way(
                lambda _: each(world.Send, sources), lambda: each(world.Recv, targets)
            ),
            peers.AT_ONCE: Way(
                lambda _: at_once(world.Isend, sources), lambda: at_once(world.Irecv, targets)
            ),
        }

    def shape_free(self, message: Any) -> dict[str, Way]:
        def pickled(world: Any) -> Way:
            send, recv, peer = world.send, world.recv, self._peer
            return Way(lambda x: send(x, peer), lambda: recv(None, peer))

        ways = {"pickle": pickled(self._world), "pkl5": pickled(pkl5.Intracomm(self._world))}
        if isinstance(message, dict):
            if type(leaves(message)[0]) is not np.ndarray:
                return ways
            return ways | {peers.HEADER: self._pickled_header()}
        handshake = self._handshake()
        if type(message) is np.ndarray:
            return ways | {peers.HANDSHAKE: handshake}
        import torch

        send, recv = handshake
        tensors = Way(lambda x: send(x.numpy()), lambda: torch.from_numpy(recv()))
        return ways | {peers.HANDSHAKE: tensors}

    def _handshake(self) -> Way:
        send, recv, peer = self._world.Send, self._world.Recv, self._peer
        ndim = array.array("q", [0])
        ndim_memory = memoryview(ndim)

        def send_array(x: Any) -> None:
            ndim[0] = x.ndim
            send(ndim_memory, peer)
            send(memoryview(array.array("q", x.shape)), peer)
            send(x.data, peer)

        def recv_array() -> Any:
            recv(ndim_memory, peer)
            shape = ndim * ndim[0]
            recv(memoryview(shape), peer)
            x = np.empty(shape.tolist(), np.float32)
            recv(x.data, peer)
            return x

        return Way(send_array, recv_array)

    def _pickled_header(self) -> Way:
        world, peer = self._world, self._peer

        def send(tree: Any) -> None:
            world.send([(key, x.shape, x.dtype.char) for key, x in tree.items()], peer)
            MPI.Request.Waitall([world.Isend(x.data, peer) for x in tree.values()])

        def recv() -> Any:
            tree = {key: np.empty(shape, dtype) for key, shape, dtype in world.recv(None, peer)}
            MPI.Request.Waitall([world.Irecv(x.data, peer) for x in tree.values()])
            return tree

        return Way(send, recv)

    def all_reduce(self) -> Callable[[Any], object]:
        reduce, in_place = self._world.Allreduce, MPI.IN_PLACE
        return lambda x: reduce(in_place, x)

    def all_gathers(self) -> dict[str, Callable[[Any], Any]]:
        return {"pickle": self._world.allgather, "pkl5": pkl5.Intracomm(self._world).allgather}

    def broadcast(self) -> Callable[[Any], object]:
        return lambda x: self._world.Bcast(x, 0)
