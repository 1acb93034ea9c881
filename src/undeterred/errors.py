"""The exceptions that Undeterred raises, and those that steer a trial."""


class UndeterredError(Exception):
    """A mistake or a condition that its message explains in full.

    The command line prints the message without a traceback.
    """


class InvalidExperimentException(UndeterredError):
    """The trial's code or config asks for something that cannot be done."""


class InvalidConfigurationException(InvalidExperimentException, ValueError):
    """An experiment config is malformed."""


class NotFoundException(UndeterredError, LookupError):
    """The store holds no such experiment, trial, checkpoint or series."""


class CheckpointNotFound(NotFoundException):
    """A checkpoint, or a file that it needs, does not exist."""


class StorageError(UndeterredError):
    """The store could not be read or written. What it already held is intact."""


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
