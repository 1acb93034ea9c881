"""The exceptions that Undeterred raises, and those that steer a trial."""

from collections.abc import Collection


class UndeterredError(Exception):
    """A mistake or a condition that its message explains in full.

    The command line prints the message without a traceback.
    """


class InvalidExperimentException(UndeterredError):
    """The trial's code or config asks for something that cannot be done."""


class InvalidConfigurationException(InvalidExperimentException, ValueError):
    """An experiment config is malformed."""


class InvalidFilter(UndeterredError, ValueError):
    """A filter, sort order or list of columns is malformed. `position` indexes its text."""

    def __init__(self, cause: str, position: int, subject: str = "filter") -> None:
        super().__init__(cause, position, subject)
        self.position = position

    def __str__(self) -> str:
        cause, position, subject = self.args
        return f"In the {subject}, at character {position + 1}: {cause}."


class NotFoundException(UndeterredError, LookupError):
    """The store holds no such experiment, trial, checkpoint or series."""


class CheckpointNotFound(NotFoundException):
    """A checkpoint, or a file that it needs, does not exist."""


class StorageError(UndeterredError):
    """The store could not be read or written. What it already held is intact."""


class ServerUnreachable(StorageError):
    """The server did not answer. Trying again later may work."""


class CatalogUnreachable(StorageError):
    """PostgreSQL did not answer, or went away during a transaction. Later it may be back."""


class UnauthenticatedException(UndeterredError):
    """The server was given no token, or one that it does not know."""


class ForbiddenException(UndeterredError):
    """The token's user does not have the role that this needs."""


class InternalException(Exception):
    """A protocol between two parts of the harness was broken."""


class InvalidHP(Exception):
    """Raised by a trial to say that its hyperparameters make no sense. Not a failure."""

    def __init__(self, msg: str = "invalid hyperparameters") -> None:
        super().__init__(msg)


class SkipWorkloadException(Exception):
    """Raised by a controller to answer the current workload with `workload.Skipped()`."""


class WorkerFinishedGracefully(Exception):
    """Raised to unwind a framework's own training loop as a success."""


class RankLost(RuntimeError):
    """Another rank exited, or never came, while this one was waiting for it."""


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence to follow one which says that `name` is not among the `known` ones."""
    import difflib

    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = [repr(other) for other in sorted(known)[:10]] + ["..."] * (len(known) > 10)
    return f"There are: {', '.join(shown)}." if known else "There are none."
