import math
import subprocess
import sys
import time

import pytest

from undeterred.catalog.rows import State
from undeterred.catalog.runs import scripts
from undeterred.errors import CheckpointNotFound, UndeterredError
from undeterred.journal import records
from undeterred.journal.records import Outcome
from undeterred.system.processes import Process


def test_a_resume_leaves_one_curve(trial):
    first = trial.attempt()
    for step in range(1, 1001):
        first.report(step, 1.0)
        if step == 500:
            saved = first.save_in_own_loop(500)
    second = trial.attempt()
    assert (trial.row.checkpoint_uuid, trial.row.resumed_step) == (saved.name, 500)
    assert trial.series().step.tolist() == list(range(1, 501))
    for step in range(501, 1001):
        second.report(step, 2.0)
    assert trial.series().step.tolist() == list(range(1, 1001))
    assert trial.series().value.tolist() == [1.0] * 500 + [2.0] * 500
    assert [report.attempt for report in trial.store.results.reports(trial.id)] == [1] * 500 + [
        2
    ] * 500


def test_with_no_checkpoint_all_of_our_own_loop_is_hidden_and_nothing_deleted(trial):
    first = trial.attempt()
    first.append(records.LoopStarted())
    first.report(0, 1.0, "validation")
    trial.attempt()
    assert trial.store.results.series_names(trial.id) == []
    with trial.store.database.reading() as connection:
        assert connection.exec_driver_sql("SELECT sum(points) FROM chunks").scalar() == 1


def test_a_rollback_takes_back_the_best_so_far(make_trial):
    trial = make_trial(smaller_is_better=False)
    first = trial.attempt()
    first.report(10, 0.5, "validation")
    first.save_in_own_loop(10)
    first.report(20, 0.9, "validation")
    assert first.experiment_best() == 0.9
    assert trial.attempt().experiment_best() == 0.5
    assert trial.store.catalog.trial(trial.id).best_validation == 0.5


def test_what_is_not_finite_is_never_the_best(trial):
    writer = trial.attempt()
    writer.report(1, math.nan, "validation")
    writer.report(2, -math.inf, "validation")
    assert writer.experiment_best() is None
    writer.report(3, 4.0, "validation")
    assert writer.experiment_best() == 4.0


def test_a_zombie_changes_nothing(trial):
    zombie = trial.attempt()
    zombie.report(1, 1.0)
    kept = zombie.save(1)
    successor = trial.attempt()
    zombie.report(2, 666.0)
    zombie.save(2)
    zombie.append(records.Metadata({"by": "zombie"}, replace=True))
    successor.report(2, 2.0)
    assert trial.series().value.tolist() == [1.0, 2.0]
    assert [row.uuid for row in trial.checkpoints()] == [kept.name]
    assert trial.store.catalog.trial(trial.id).metadata == {}


def test_a_script_that_goes_back_further_than_its_checkpoint_leaves_one_curve(trial):
    first = trial.attempt()
    for step in (1, 2, 3):
        first.report(step, 1.0)
    first.save(3)
    trial.attempt().report(2, 2.0)
    assert (trial.series().step.tolist(), trial.series().value.tolist()) == ([1, 2], [1.0, 2.0])


def test_a_checkpoint_that_has_only_a_time_rolls_back_by_it(trial):
    first = trial.attempt()
    first.log(64_000, 1.0)
    time.sleep(0.001)
    first.save(1000, replays_after=time.time())
    time.sleep(0.001)
    first.log(3, 2.0)
    trial.attempt()
    assert trial.series().step.tolist() == [64_000]


def test_a_half_written_checkpoint_is_never_listed_and_is_cleared_away(trial):
    first = trial.attempt()
    whole, half = first.save(1), first.begin_checkpoint()
    (half / "weights").write_text("hal")
    assert [row.uuid for row in trial.checkpoints()] == [whole.name]
    with pytest.raises(CheckpointNotFound):
        trial.store.checkpoints.get(half.name)
    trial.attempt()
    assert trial.row.checkpoint_uuid == whole.name
    assert list(whole.parent.iterdir()) == [whole]


def test_reports_for_one_step_merge_across_ingestions(trial):
    writer = trial.attempt()
    writer.append(records.Report("validation", 5, 0.0, {"other": 1}))
    writer.save(5)
    assert trial.checkpoints()[0].validation == {"other": 1}
    writer.report(5, 0.25, "validation")
    assert trial.checkpoints()[0].validation == {"other": 1, "m": 0.25}
    assert writer.experiment_best() == 0.25


@pytest.mark.parametrize(
    ("accounts", "cause"),
    [
        ([(5.0, "a"), (2.0, "a"), (math.inf, "a")], 0),
        ([(math.inf, "a"), (5.0, "a"), (2.0, "a")], 1),
        ([(5.0, "a"), (2.0, "b"), (math.inf, "c")], 1),
    ],
)
def test_the_cause_is_a_machines_first_error_and_between_machines_the_earliest(
    trial, accounts, cause
):
    writer = trial.attempt()
    for number, (moment, machine) in enumerate(accounts):
        writer.append(records.Ended(moment, Outcome.FAILED, str(number), machine))
    assert trial.store.attempts.account(trial.row).error == str(cause)


def test_an_experiment_has_one_supervisor_and_pauses_when_it_dies(trial):
    trial.attempt()
    other = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    with pytest.raises(UndeterredError, match="already running"):
        trial.store.catalog.claim(trial.experiment_id, Process.of(other.pid))
    trial.store.attempts.release(trial.experiment_id, State.PAUSED)
    trial.store.catalog.claim(trial.experiment_id, Process.of(other.pid))
    trial.attempt()
    trial.store.refresh()
    assert trial.store.catalog.trial(trial.id).state is State.RUNNING

    other.communicate(b"\n")
    trial.store.refresh()
    assert trial.store.catalog.experiment(trial.experiment_id).state is State.PAUSED
    assert trial.store.catalog.trial(trial.id).state is State.PAUSED
    assert trial.store.attempts.of_trial(trial.id)[-1].outcome is Outcome.LOST


def test_a_reused_process_id_is_not_taken_for_its_earlier_owner():
    me = Process.current()
    assert me.may_be_alive()
    assert not Process(me.host, me.pid, me.birth + "0").may_be_alive()


def test_a_checkpoint_keeps_a_copy_of_what_it_links_to(trial, tmp_path):
    writer = trial.attempt()
    folder, outside = writer.begin_checkpoint(), tmp_path / "weights"
    outside.write_text("then")
    (folder / "weights").symlink_to(outside)
    writer.commit_checkpoint(folder, 1, 0.0, {})
    outside.write_text("later")
    assert (folder / "weights").read_text() == "then"


def test_taking_over_a_running_script_by_its_external_id_is_warned_of(store, caplog):
    def begin():
        ids = {"external_experiment_id": "e", "external_trial_id": "t"}
        return scripts.begin(store, {"name": "script"}, {}, **ids)

    store.attempts.end_script(begin().uuid, Outcome.COMPLETED)
    begin()
    assert caplog.text == ""
    assert begin().number == 3
    assert f"Trial 1 was still running, in {Process.current()}" in caplog.text
