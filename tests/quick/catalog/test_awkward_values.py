"""What SQLite and PostgreSQL would treat differently, if left to themselves."""

import math
import random
import threading

import pytest

from undeterred.catalog import schema as t
from undeterred.catalog.entities import ranking
from undeterred.catalog.results.results import LogFilter
from undeterred.catalog.series import CHUNK_POINTS, make_series, to_column
from undeterred.errors import NotFoundException
from undeterred.journal import records


def test_any_text_comes_back_and_can_be_searched_for(trial):
    lines = ["a\0b", "\uffff\ufffe", "\uffff\0\uffff", "100%_\\/", "École", "😀", ""]
    trial.attempt().append(records.LogLines(1.0, 2**40, "stdout", lines))
    trial.store.refresh()

    def found(text=None):
        return [row.text for row in trial.store.results.logs(trial.id, LogFilter(text=text))]

    assert found() == lines
    assert (found("A\0"), found("%_\\/"), found("COLE")) == (["a\0b"], ["100%_\\/"], ["École"])
    assert found("école") == []


def test_text_sorts_by_code_point(store):
    names = ["b", "_", "B", "é", "a b", "ab", "Z"]
    for name in names:
        store.catalog.add_trial(store.catalog.create_experiment({"name": name}), 0, {}, 0)
    assert [row.name for row in store.finder.page(sort_by=["name"]).trials] == sorted(names)
    assert store.finder.page('name < "a"').total == 3


def test_huge_numbers_are_kept_or_match_nothing(trial):
    store, huge = trial.store, 2**40
    made = store.catalog.create_experiment({"name": "grid"}, planned_trials=huge, slots=huge)
    assert store.catalog.experiment(made).planned_trials == huge
    assert store.results.logs(huge, LogFilter(ranks=[huge]), after_id=huge, limit=huge) == []
    assert store.checkpoints.of_trial(huge) == store.catalog.trials(huge) == []
    with pytest.raises(NotFoundException):
        store.media.data(huge)


def test_sums_that_overflow_and_odd_metrics_hold_nothing_up(trial):
    writer, steps = trial.attempt(), range(2 * CHUNK_POINTS)
    large = make_series(steps, [1.5e308 / CHUNK_POINTS] * len(steps), steps)
    writer.append(records.Report("training", 1, 1.0, {}, columns={"large": to_column(large)}))
    for step, value in enumerate([math.nan, True, math.inf, 2**63 - 1]):
        writer.report(step, value, "validation")
    trial.store.refresh()
    sums = {row.name: row.sum for row in trial.store.results.series_summaries(trial.id)}
    assert sums == {"large": math.inf, "m": 2.0**63}
    assert trial.store.results.best_validation(trial.experiment_id) == 1.0


def test_long_names_stay_apart_and_find_their_own(trial):
    long = random.Random(0).randbytes(3000).hex()
    store, writer = trial.store, trial.attempt()
    for step in range(2):
        writer.append(records.Report(long, step, 1.0, {f"{long}a": 1.0, f"{long}b": 2.0}))
        store.refresh()
    writer.append(records.Hparams({long: 3}))
    writer.append(records.Media(records.MediaKind.TABLE, long, long, 1, 1.0, b"{}"))
    writer.append(records.ArtifactSaved(long, "reference", 1.0, "/data", {}, {}))
    assert trial.series(f"{long}a", long).value.tolist() == [1.0, 1.0]
    assert trial.series(f"{long}b", long).value.tolist() == [2.0, 2.0]
    assert store.catalog.trial(trial.id).hparams == {long: 3}
    assert store.media.latest(trial.id, [records.MediaKind.TABLE], long, long, None).size == 2
    assert store.artifacts.find(trial.id, long).location == "/data"


def test_the_default_project_is_first_even_after_a_rollback(store):
    with pytest.raises(NotFoundException):
        store.catalog.create_experiment({"name": "refused"}, project_id=7)
    made = store.catalog.experiment(store.catalog.create_experiment({"name": "kept"}))
    assert (made.project_id, made.workspace_id) == (1, 1)


def test_of_equal_scores_the_earlier_leads_though_its_row_was_rewritten(trial):
    first, store = trial.id, trial.store
    for number in (1, 2):
        trial.attempt().report(1, 0.5, "validation")
        store.refresh()
        trial.id = store.catalog.add_trial(trial.experiment_id, number, {}, 0)
    with store.database.writing() as connection:
        connection.execute(t.reports.update().filter_by(trial_id=first).values(step=2))
    assert ranking.leaders(store.database, trial.experiment_id, 1) == [first]


def test_a_reader_keeps_its_view_and_writers_take_turns(trial):
    restarts = t.trials.select().with_only_columns(t.trials.c.restarts)

    def count_up():
        database = type(trial.store)().database
        for _ in range(20):
            with database.writing() as connection:
                connection.execute(t.trials.update(), {"restarts": connection.scalar(restarts) + 1})

    with trial.store.database.reading() as view:
        assert view.scalar(restarts) == 0
        threads = [threading.Thread(target=count_up) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert view.scalar(restarts) == 0
    assert trial.store.catalog.trial(trial.id).restarts == 60
