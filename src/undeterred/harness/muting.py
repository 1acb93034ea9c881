"""Keep work that a resume repeats, only to set things up again, out of the trial's record."""

import contextlib
from collections.abc import Iterator

from undeterred.tracking import Run


@contextlib.contextmanager
def unrecorded(run: Run) -> Iterator[None]:
    """Make a run that the trial holds behave as another rank's does, which records nothing."""
    own = dict(vars(run))
    vars(run).update(vars(Run(run.id, None)))
    try:
        yield
    finally:
        vars(run).update(own)
