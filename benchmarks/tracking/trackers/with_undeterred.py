import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import undeterred
from benchmarks.tracking import work

_GOOD_TRIALS = f"hparams.lr < {work.LR_LIMIT} and validation.loss < {work.LOSS_LIMIT}"


@contextlib.contextmanager
def opened(name: str) -> Iterator[work.Log]:
    with undeterred.init(project=work.PROJECT, name=name, hparams=work.HPARAMS) as run:
        _id_file(name).write_text(str(run.id))
        yield run.log


def read(name: str, *metrics: str) -> list[work.Curve]:
    trial = undeterred.client.get_trial(int(_id_file(name).read_text()))
    return [(series.step, series.value) for series in map(trial.series, metrics)]


def add_trials(trials: Sequence[work.Trial]) -> None:
    # Not at the top, where opening a run would be charged for it.
    from benchmarks.tracking import bulk

    bulk.add_trials(trials)


def find() -> list[str]:
    found = undeterred.client.find_trials(_GOOD_TRIALS, sort_by="validation.loss")
    return [trial.name for trial in found]


def _id_file(name: str) -> Path:
    return Path(f"{name}.id")
