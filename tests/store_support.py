"""A store in each kind of catalog, and trials whose attempts a test writes by hand."""

import time

import pytest
from store_contract import LOCAL

from undeterred.catalog.store import Store
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link
from undeterred.link.direct import DirectTransport
from undeterred.link.file_area import FileArea
from undeterred.system.processes import Process


class Trial:
    """A supervised trial, whose attempts the test starts and writes for."""

    def __init__(self, store, smaller_is_better=True):
        self.store = store
        config = {"name": "t", "searcher": {"metric": "m", "smaller_is_better": smaller_is_better}}
        self.experiment_id = store.catalog.create_experiment(
            config, written_config=config, snapshot="none", storage="checkpoints"
        )
        store.catalog.claim(self.experiment_id, Process.current())
        self.id = store.catalog.add_trial(self.experiment_id, 0, {}, 1)

    def attempt(self):
        self.row = self.store.attempts.start(self.id)
        spec = AttemptSpec(
            home=str(self.store.home.root),
            experiment_id=self.experiment_id,
            trial_id=self.id,
            uuid=self.row.uuid,
            number=self.row.number,
            managed=True,
            seed=1,
            hparams={},
            config={},
            snapshot=None,
            latest_checkpoint=self.row.checkpoint_uuid,
        )
        return Writer(spec)

    def series(self, name="m", group="training"):
        self.store.refresh()
        return self.store.results.series(self.id, group, name)

    def checkpoints(self):
        self.store.refresh()
        return self.store.checkpoints.of_trial(self.id)


class Writer(Link):
    def __init__(self, spec):
        files = FileArea(spec)
        journal = Journal(files.home.journals, spec.uuid)
        super().__init__(spec, journal, files, DirectTransport(spec))

    def report(self, step, value, group="training"):
        self.append(records.Report(group, step, time.time(), {"m": value}))

    def log(self, step, value, name="m"):
        self.append(records.Scalars("training", step, time.time(), {name: value}))

    def save_in_own_loop(self, step):
        folder = self.begin_checkpoint()
        self.append(records.StateCaptured(folder.name))
        self.commit_checkpoint(folder, step, time.time(), {"steps_completed": step}, time.time())
        return folder

    def save(self, step, replays_after=None):
        folder = self.begin_checkpoint()
        (folder / "weights").write_text(str(step))
        self.commit_checkpoint(folder, step, time.time(), {"steps_completed": step}, replays_after)
        return folder


@pytest.fixture(params=LOCAL)
def kept_in(request):
    if request.param == "postgres":
        request.getfixturevalue("catalog_in_postgres")
    return request.param


@pytest.fixture
def store(kept_in):
    return Store()


@pytest.fixture
def make_trial(store):
    return lambda **options: Trial(store, **options)


@pytest.fixture
def trial(make_trial):
    return make_trial()
