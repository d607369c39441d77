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
    """This rank's place in a pipeline whose stages are the ranks of `comm`, in order.

    A send to a stage that does not exist does nothing, and a receive from one returns None. The
    calls raise as `Communicator.send` and `Communicator.recv` do.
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
        """True on rank 0, which has no previous stage."""
        return self._previous is None

    @property
    def is_last(self) -> bool:
        """True on the last rank, which has no next stage."""
        return self._next is None

    def send_forward(self, obj: Any, *, timeout: float | None = None) -> None:
        """Sends `obj` to the next stage. Raises `CommTimeout` after `timeout` seconds."""
        self._exchange(obj, self._next, None, {"timeout": timeout})

    def recv_forward(self, **options: Unpack[_Options]) -> Any:
        """Returns the previous stage's message, or None on the first stage.

        `options` are `out`, `framework`, `device` and `timeout`, as in `Communicator.recv`.
        """
        return self._exchange(None, None, self._previous, options)

    def send_backward(self, obj: Any, *, timeout: float | None = None) -> None:
        """Sends `obj` to the previous stage. Raises `CommTimeout` after `timeout` seconds."""
        self._exchange(obj, self._previous, None, {"timeout": timeout})

    def recv_backward(self, **options: Unpack[_Options]) -> Any:
        """Returns the next stage's message, or None on the last stage.

        `options` are `out`, `framework`, `device` and `timeout`, as in `Communicator.recv`.
        """
        return self._exchange(None, None, self._next, options)

    def send_forward_recv_backward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """Sends `obj` to the next stage, and returns that stage's message.

        `options` are `out`, `framework`, `device` and `timeout`, as in `Communicator.recv`.
        """
        return self._exchange(obj, self._next, self._next, options)

    def send_backward_recv_forward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """Sends `obj` to the previous stage, and returns that stage's message.

        `options` are `out`, `framework`, `device` and `timeout`, as in `Communicator.recv`.
        """
        return self._exchange(obj, self._previous, self._previous, options)

    def send_forward_recv_forward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """Sends `obj` to the next stage, and returns the previous stage's message.

        `options` are `out`, `framework`, `device` and `timeout`, as in `Communicator.recv`.
        """
        return self._exchange(obj, self._next, self._previous, options)

    def send_backward_recv_backward(self, obj: Any, **options: Unpack[_Options]) -> Any:
        """Sends `obj` to the previous stage, and returns the next stage's message.

        `options` are `out`, `framework`, `device` and `timeout`, as in `Communicator.recv`.
        """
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
