"""What the protocol asks the runtime to do. Each action is (kind, peer, subject)."""

from __future__ import annotations

from typing import Any

from commlib.core.state import OPEN, Peer, Request, State
from commlib.wire.frames import Control

GREET = "greet"  # send a hello, and listen for the peer's frames
TELL = "tell"  # send this control frame
SEND_FRAME = "send frame"  # then report `frame_sent`
SEND_PAYLOADS = "send payloads"  # on the send's lane; then seal them, and report `part_sent`
RECEIVE_PAYLOADS = "receive payloads"  # and their seal; then report `part_received`
CHECK = "check"  # a receive is matched; report `accept` or `decline`
LAUNCH = "launch"  # this slot's turn on the GPU has come; then report `launched`
FINISHED = "finished"  # an observed request has ended
FAIL = "fail"  # the communicator has failed, so stop every transfer
FAIL_GPU = "fail GPU"  # only the GPU's transfers have
DROP = "drop"  # stop the transfers of this lost peer, after any last goodbye

Action = tuple[str, Peer | None, Any]


class Actions:
    def __init__(self) -> None:
        self.pending: list[Action] = []
        self.finished = 0  # how many requests have ended so far

    def add(self, kind: str, peer: Peer | None, subject: Any) -> None:
        self.pending.append((kind, peer, subject))

    def tell(self, peer: Peer, control: Control) -> None:
        if peer.state is OPEN:
            self.add(TELL, peer, control)

    def finish(self, request: Request, state: State, error: BaseException | None) -> None:
        request.move(state)
        request.error = error
        request.finished = True
        self.finished += 1
        if request.observed:
            self.add(FINISHED, None, request)
