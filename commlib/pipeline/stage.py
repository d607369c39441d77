"""Messages between the neighbours in a pipeline, for people who write their own schedule."""

from __future__ import annotations

from typing import Any, TypedDict, Unpack

from commlib import Communicator, UsageError
from commlib.eager import eager
from commlib.pipeline import tags


class _Options(TypedDict, total=False):
    out: Any
    framework: str | None
    device: object
    timeout: float | None


class Stage:
    """This rank's place in a pipeline whose stages are `comm`'s ranks, in order.

    At the ends a send does nothing and a receive gives None. Receives and fused pairs take the
    options of `comm.recv`: `out`, `framework`, `device` and `timeout`.
    """

    def __init__(self, comm: Communicator) -> None:
        if not isinstance(comm, Communicator):
            raise UsageError(
                f'a pipeline needs a communicator, such as mesh["pp"], not a {type(comm).__name__}'
            )
        self._comm = comm
        self._previous = comm.rank - 1 if comm.rank else None
        self._next = comm.rank + 1 if comm.rank + 1 < comm.world_size else None

    @property
    def is_first(self) -> bool:
        return self._previous is None

    @property
    def is_last(self) -> bool:
        return self._next is None

    def send_forward(self, obj: Any, *, timeout: float | None = None) -> None:
        """Sends to the next stage."""
        self._exchange(obj, self._next, None, {"timeout": timeout})

    def recv_forward(self, **options: Unpack[_Options]) -> Any:
        """Receives from the previous stage."""
        return self._exchange(None, None, self._previous, options)

    def send_backward(self, obj: Any, *, timeout: float | None = None) -> None:
        """Sends to the previous stage."""
        self._exchange(obj, self._previous, None, {"timeout": timeout})

    def recv_backward(self, **options: Unpack[_Options]) -> Any:
        """Receives from the next stage."""
        return self._exchange(None, None, self._next, options)

    def send_forward_recv_backward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """One exchange with the next stage."""
        return self._exchange(obj, self._next, self._next, options)

    def send_backward_recv_forward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """One exchange with the previous stage."""
        return self._exchange(obj, self._previous, self._previous, options)

    def send_forward_recv_forward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """Sends to the next stage while receiving from the previous one."""
        return self._exchange(obj, self._next, self._previous, options)

    def send_backward_recv_backward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """Sends to the previous stage while receiving from the next one."""
        return self._exchange(obj, self._previous, self._next, options)

    @eager
    def _exchange(self, obj: Any, dst: int | None, src: int | None, options: _Options) -> Any:
        # Checked here so that the ends, and a pipeline of one, refuse what other stages would.
        if unknown := options.keys() - _Options.__optional_keys__:
            raise UsageError(
                f"stage {self._comm.rank}: the options are out, framework, device and timeout, "
                f"not {', '.join(sorted(unknown))}"
            )
        if src is None:
            if dst is not None:
                self._comm.send(obj, dst, tag=tags.STAGE, timeout=options.get("timeout"))
            return None
        if dst is None:
            return self._comm.recv(src, tag=tags.STAGE, **options)
        return self._comm.sendrecv(obj, dst, src, tag=tags.STAGE, **options)

    def __repr__(self) -> str:
        return f"<commlib.pipeline.Stage {self._comm.rank} of {self._comm.world_size}>"
