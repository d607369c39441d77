"""What a rank does about a lost peer, where that does not fail the communicator.

Whatever needs the peer fails, and the rest goes on. A collective that is running fails only once it
cannot finish, and its rank then tells the others that the group's collectives are *broken* from
that one on.
"""

from __future__ import annotations

from collections.abc import Callable

from commlib.core.actions import DROP, FAIL_GPU, Actions
from commlib.core.departures import Departures
from commlib.core.gpu_order import GpuOrder
from commlib.core.receiver import Receiver
from commlib.core.sender import Sender
from commlib.core.state import Group, Peer
from commlib.errors import CommError, PeerError
from commlib.wire.frames import Broken, Goodbye, fitted

_ALL_FINISHED = 1 << 60  # so that a lost peer's made-up goodbye ends no collective by itself


class Isolation:
    def __init__(
        self,
        groups: dict[int, Group],
        contact: Callable[[int], Peer],
        actions: Actions,
        departures: Departures,
        sender: Sender,
        receiver: Receiver,
        gpu_order: GpuOrder,
    ) -> None:
        self._groups, self._contact, self._actions = groups, contact, actions
        self._departures, self._gpu_order = departures, gpu_order
        self._sender, self._receiver = sender, receiver

    def forget(self, peer: Peer, reason: str, farewell: Goodbye | None) -> None:
        """Ends all that involves a peer that has just been lost. It may still hear a `farewell`."""
        has_closed = peer.goodbye is not None and not peer.goodbye.failed
        self._actions.add(DROP, None, (peer, farewell))
        if has_closed:
            reason = f"rank {peer.rank} closed in mid-transfer"
        else:
            peer.goodbye = Goodbye(reason, True, _ALL_FINISHED)
            self._departures.hear_goodbye(peer)
            self._departures.lost.add(peer.rank)
        self._sender.forget(peer, reason)
        failed_any = self._receiver.forget(peer, reason)
        if not has_closed:
            self.fail_gpu(
                PeerError(f"no GPU transfer works until shrink, as {reason}", rank=peer.rank)
            )
            for group in list(self._groups.values()):
                self.note_loss(group, peer, group in failed_any)
        self._receiver.end_hopeless(self._receiver.posted([peer]))

    def note_loss(self, group: Group, peer: Peer, is_reported: bool = False) -> None:
        if peer.rank in group.members and peer.goodbye is not None:
            self._receiver.report_loss(group, peer, is_reported)
            self.break_group(group, group.collectives_started, peer.goodbye.reason, peer.rank)

    def break_group(self, group: Group, first: int, reason: str, blames: int | None) -> None:
        """Ends the group's collectives from the one of this number on, here and on every member."""
        notice = Broken(group.id, first, fitted(reason), blames)
        if self.hear(notice):
            for place, rank in enumerate(group.members):
                if place != group.rank:
                    self._actions.tell(self._contact(rank), notice)

    def hear(self, notice: Broken) -> bool:
        """Gives True if it is news."""
        known = self._departures.broken.get(notice.group)
        if known is not None and known.first <= notice.first:
            return False
        self._departures.broken[notice.group] = notice
        for peer in list(self._receiver.senders):
            self._receiver.drop_unwanted(peer, list(peer.unexpected))
        return True

    def fail_gpu(self, error: CommError) -> None:
        if self._departures.gpu_failure is None:
            self._departures.gpu_failure = error
            self._actions.add(FAIL_GPU, None, error)
            self._gpu_order.clear()
            self._sender.fail_gpu(error)
            self._receiver.fail_gpu()
