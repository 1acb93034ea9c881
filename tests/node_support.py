"""A store with a real endpoint, and nodes that have homes of their own, without any cluster."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import msgspec

from undeterred.catalog.runs import tokens
from undeterred.catalog.store import Store
from undeterred.journal.spec import SPEC_VARIABLE, AttemptSpec, Placement
from undeterred.link.http import nodes
from undeterred.storage import snapshot
from undeterred.system.home import Home

CONFIG = {"name": "on nodes", "searcher": {"metric": "loss", "smaller_is_better": True}}


class Site:
    """It plays the supervisor's part, and each agent's."""

    def __init__(self, folder):
        self.folder = folder
        self.store = Store(Home(folder / "store"))
        (folder / "code").mkdir()
        (folder / "code" / "model.py").write_text("WIDTH = 3\n")
        self.code = snapshot.save(self.store.home, snapshot.list_code(folder / "code"))
        self.endpoint = subprocess.Popen(
            [sys.executable, "-m", "undeterred.server.endpoint", "127.0.0.1"],
            env={**os.environ, "UNDETERRED_HOME": str(self.store.home.root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.url = self.endpoint.stdout.readline().strip()

    def close(self):
        assert self.endpoint.communicate(timeout=60) == ("", "")
        assert self.endpoint.returncode == 0

    def new_trial(self, storage="checkpoints"):
        catalog = self.store.catalog
        experiment = catalog.create_experiment(
            CONFIG, snapshot=self.code, storage=storage, origin=str(self.folder)
        )
        return catalog.add_trial(experiment, 0, {}, 1)

    def start(self, trial_id=None, **fields):
        """Return the attempt, and the spec that would be sent to its first node."""
        trial = self.store.catalog.trial(trial_id or self.new_trial())
        attempt = self.store.attempts.start(trial.id)
        own = AttemptSpec(
            home=str(self.store.home.root),
            experiment_id=trial.experiment_id,
            trial_id=trial.id,
            uuid=attempt.uuid,
            number=attempt.number,
            managed=True,
            seed=1,
            hparams={},
            config=CONFIG,
            snapshot=self.code,
            storage=self.store.catalog.experiment(trial.experiment_id).storage,
            latest_checkpoint=attempt.checkpoint_uuid,
            slots=[0],
            **fields,
        )
        own.save()
        return attempt, changed(
            own,
            server=self.url,
            token=tokens.issue(self.store, attempt),
            supervisor_socket=None,
            placement=Placement(0, ["127.0.0.1"], [1], (0, 0), "secret"),
        )


changed = msgspec.structs.replace


def arrive(spec, home):
    with mock.patch.dict(os.environ, UNDETERRED_HOME=str(home)):
        return nodes.arrive(spec)


def run_on_node(spec, program, *arguments):
    work = spec.trial_folder / "work"
    snapshot.extract(Home(Path(spec.home)), spec.snapshot, work)
    variables = {SPEC_VARIABLE: str(spec.save()), "UNDETERRED_HOME": spec.home}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)],
        cwd=work,
        env={**os.environ, **variables, "UNDETERRED_RANK_SECRET": spec.placement.secret},
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
