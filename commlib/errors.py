"""The errors that commlib raises."""


class CommError(Exception):
    """Base class of every commlib error."""


class ConfigError(CommError):
    """An option, a config file or the launcher's environment is wrong."""


class BackendUnavailable(CommError):
    """The chosen backend or framework cannot run here."""


class UsageError(CommError, ValueError):
    """A call had a bad argument, or came at a time when it cannot work."""


class UnsupportedType(CommError, TypeError):
    """A value cannot travel, or cannot arrive exactly as it was sent."""


class MismatchError(CommError):
    """A message does not fit its `out`, or ranks disagree in a collective."""


class CommTimeout(CommError, TimeoutError):
    """A wait passed its deadline."""


class PeerError(CommError):
    """Another rank raised, closed, died or cannot be reached.

    `rank` is that rank's number in this communicator, or None if unknown. `args` has the text.
    """

    def __init__(self, *args: object, rank: int | None = None) -> None:
        super().__init__(*args)
        self.rank = rank


class ProtocolError(CommError):
    """A peer sent bytes that are not a valid commlib frame."""
