"""Read what a workspace's experiments have recorded."""

import os

from benchmarks.support.workspace import Workspace
from undeterred import client


def trials_in(space: Workspace) -> list[client.Trial]:
    os.environ["UNDETERRED_HOME"] = str(space.home)
    return [trial for experiment in client.list_experiments() for trial in experiment.list_trials()]
