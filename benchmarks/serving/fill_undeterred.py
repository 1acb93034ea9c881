"""Store short trials, and long series as a trial class reports its batches' losses."""

import sys
import time

import numpy as np

from benchmarks.serving import contents
from benchmarks.tracking import bulk, work
from undeterred.catalog.series import make_series, to_column
from undeterred.journal import records


def _long_run(points: int) -> bulk.Run:
    now = time.time()
    times = contents.step_times(points, now)
    series = make_series(np.arange(points), contents.spiked_loss(points), times)
    report = records.Report(records.TRAINING, points, now, {}, columns={"loss": to_column(series)})
    return contents.series_name(points), work.HPARAMS, [report]


if __name__ == "__main__":
    trials, points = map(int, sys.argv[1:])
    bulk.add_trials(work.trials(trials))
    if points:
        bulk.add_runs(map(_long_run, (points, points * contents.LONGER)))
