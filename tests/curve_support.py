"""Record trials through real journals, with series of any length in one call."""

import time

import numpy as np

from undeterred.catalog.runs import scripts
from undeterred.catalog.series import make_series, to_column
from undeterred.catalog.store import Store
from undeterred.journal import records
from undeterred.link.base import open_link
from undeterred.system.home import Home


class Recording:
    """A tracked script's trial. It runs until its `with` block ends."""

    def __init__(self, home, name="recorded", hparams=None, config=None, **options):
        self.store = Store(Home(home))
        settings = {"name": name, **(config or {})}
        self._spec = scripts.begin(self.store, settings, hparams or {}, **options)
        self.link = open_link(self._spec)
        self.id = self._spec.trial_id
        self.began = self.store.attempts.of_trial(self.id)[0].started

    def series(self, name, values, steps=None, seconds=None, group="training"):
        steps = np.arange(len(values)) if steps is None else steps
        seconds = np.arange(1, len(values) + 1) / 8 if seconds is None else np.asarray(seconds)
        column = to_column(make_series(steps, values, self.began + seconds))
        self.link.append(
            records.Report(group, int(steps[-1]), time.time(), {}, None, {name: column})
        )

    def log(self, step, values, group="training"):
        self.link.append(records.Scalars(group, step, time.time(), values))

    def splits(self, **by_name):
        self.link.append(records.Splits(by_name, automatic=False))

    def checkpoint(self, step):
        folder = self.link.begin_checkpoint()
        (folder / "weights").write_text(str(step))
        self.link.commit_checkpoint(folder, step, time.time(), {"steps_completed": step}, None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()
        scripts.finish(self.store, self._spec, records.Outcome.COMPLETED)
        self.store.refresh()
        self.store.database.disconnect()
