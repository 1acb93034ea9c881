"""Each resume is compared with the points that it superseded."""

import contextlib
import math
import time

import numpy as np
import pytest

from undeterred import client
from undeterred.catalog import schema
from undeterred.catalog.results import comparing, resumes
from undeterred.catalog.results.resumes import Mismatch
from undeterred.catalog.runs import forking, scripts
from undeterred.catalog.series import CHUNK_POINTS, make_series, to_column
from undeterred.journal import records
from undeterred.journal.files import Journal

GPU = {"gpus": ["H100"]}


def train(writer, first, last, **curves):
    """One report with a point for each batch, as a trial class makes. Curves take a step."""
    steps = np.arange(first, last + 1)
    columns = {
        name: to_column(make_series(steps, [curve(s) for s in steps], [time.time()] * len(steps)))
        for name, curve in (curves or {"loss": loss}).items()
    }
    writer.append(records.Report("training", last, time.time(), {}, None, columns))


def loss(step):
    return 1 / (1 + step / 50)


def off_from(first, factor=1.5):
    return lambda step: loss(step) * (factor if step >= first else 1)


def crash(trial, saved, last, machine=None, **curves):
    """A first attempt that saves at one step and dies at a later one. Returns the next attempt."""
    writer = trial.attempt()
    writer.append(records.Provenance({"machine": machine or {}}))
    train(writer, 1, saved, **curves)
    writer.save(saved)
    train(writer, saved + 1, last, **curves)
    writer = trial.attempt()
    writer.append(records.Provenance({"machine": machine or {}}))
    return writer


def read(trial):
    trial.store.refresh()
    return trial.store.results.resumes(trial.id)


def verdicts(trial):
    return [(r.step, r.verdict, r.difference and r.difference.step) for r in read(trial)]


def test_a_resume_is_unchecked_until_it_repeats_a_point_and_differs_by_a_single_bit(trial):
    assert read(trial) == []
    writer = crash(trial, 4, 10)
    assert verdicts(trial) == [(4, "unchecked", None)]

    train(writer, 5, 7)
    assert [(r.attempt, r.verdict, r.points) for r in read(trial)] == [(2, "exact", 3)]

    train(writer, 8, 20, loss=lambda step: math.nextafter(loss(step), 9) if step > 8 else loss(8))
    (resume,) = read(trial)
    assert resume.verdict == "differs"
    assert resume.difference == Mismatch(9, "training", "loss", loss(9), math.nextafter(loss(9), 9))
    assert f"step 9, where training.loss was {loss(9)!r}" in str(resume)


def test_nan_equals_nan_and_nothing_else(make_trial):
    odd = {5: math.nan, 6: math.inf, 7: math.nan}
    for machine in (None, GPU):
        trial = make_trial()
        writer = crash(trial, 4, 7, machine, loss=lambda step: odd.get(step, 1.0))
        train(writer, 5, 6, loss={5: -math.nan, 6: math.inf}.get)
        assert verdicts(trial) == [(4, "exact", None)]
        train(writer, 7, 7)
        assert verdicts(trial) == [(4, "differs", 7)]


def test_timings_and_readings_of_the_clock_are_not_compared(trial):
    noise = np.random.default_rng(0)
    curves = {"loss": loss, "tokens/s": lambda _: noise.random()}
    curves["finished_at"] = lambda _: time.time() + noise.random()
    train(crash(trial, 4, 10, **curves), 5, 12, **curves)

    assert [(r.verdict, r.points) for r in read(trial)] == [("exact", 6)]


def test_measurements_are_told_from_results_by_name():
    measurements = (
        "epoch_time stepTime time_per_step train_runtime eval_samples_per_second it/s tok/sec dt "
        "batches_per_second/smoothed data_wait_share gpu_mem_gb max_memory_allocated mfu tflops "
        "Perf/total_fps SPS eta_s wall elapsed_ms loss_time iter_per_s timestamp time/loss_fn"
    )
    results = (
        "loss lr epoch tokens accuracy grad_norm duration_loss speed_mae memory_bank_loss steps "
        "timestep total_timesteps beta theta items sample_rate loss_scale counter temperature eps"
    )
    names = [*measurements.split(), *results.split()]

    assert [n for n in names if comparing.is_measurement("training", n)] == measurements.split()
    assert comparing.is_measurement("profiling", "forward")


def test_a_later_resume_is_judged_by_the_attempt_that_wrote_its_checkpoint(make_trial):
    # Two attempts that lose the same state agree with each other, and both differ.
    trial = make_trial()
    train(crash(trial, 4, 10), 5, 8, loss=off_from(6))
    train(trial.attempt(), 5, 8, loss=off_from(6))
    train(trial.attempt(), 5, 12)
    assert verdicts(trial) == [(4, "differs", 6), (4, "differs", 6), (4, "exact", None)]

    # One that goes on rightly from a run that had gone astray is not to blame.
    trial = make_trial()
    writer = crash(trial, 4, 10)
    train(writer, 5, 6, loss=off_from(5))
    writer.save(6)
    train(writer, 7, 7, loss=off_from(5))
    train(trial.attempt(), 7, 12, loss=off_from(5))
    assert verdicts(trial) == [(4, "differs", 5), (6, "exact", None)]

    # The first attempt still checks what those after it never reached.
    trial = make_trial()
    writer = crash(trial, 4, 10)
    train(writer, 5, 6)
    writer.save(6)
    train(writer, 7, 7)
    trial.attempt()
    train(trial.attempt(), 7, 12, loss=off_from(9))
    assert verdicts(trial) == [(4, "exact", None), (6, "unchecked", None), (6, "differs", 9)]
    assert read(trial)[-1].points == 4


def test_a_restart_from_the_beginning_is_checked_and_so_are_validations(trial):
    for value in (0.5, 0.5, 0.6):
        writer = trial.attempt()
        train(writer, 1, 3)
        writer.report(3, value, "validation")

    assert verdicts(trial) == [(0, "exact", None), (0, "differs", 3)]
    assert read(trial)[1].difference == Mismatch(3, "validation", "m", 0.5, 0.6)


def test_the_first_difference_is_named_in_batches_and_not_in_epochs(trial):
    writer = crash(trial, 400, 410)
    writer.log(2, 1.0, "by_epoch")
    train(writer, 401, 410)
    writer = trial.attempt()
    writer.log(2, 2.0, "by_epoch")
    train(writer, 401, 410, loss=off_from(403))

    assert read(trial)[-1].difference.step == 403


def test_many_points_at_one_step_need_not_line_up_where_a_script_resumed(trial):
    points = [(epoch, loss(10 * epoch + batch)) for epoch in range(3) for batch in range(4)]
    for logged in (points, points[2:], [*points[2:-1], (2, 9.0)]):
        writer = trial.attempt()
        for step, value in logged:
            writer.log(step, value)

    assert verdicts(trial) == [(0, "exact", None), (0, "differs", 2)]


@pytest.mark.parametrize(
    ("machine", "jump", "expected"), [(GPU, None, None), (GPU, 5, 5), (GPU, 30, 30), (None, 30, 6)]
)
def test_a_gpus_rounding_grows_gradually_and_a_jump_does_not(trial, machine, jump, expected):
    def drifting(step):
        gap = min(1e-7 * 1.15 ** (step - 5), 0.05) * math.sin(step) if step > 5 else 0
        return loss(step) * (1 + gap + (0.01 if jump and step >= jump else 0))

    writer = crash(trial, 4, 200, machine, loss=loss, accuracy=lambda _: 30 / 32)
    train(writer, 5, 200, loss=drifting, accuracy=lambda step: (30 + (step == 20)) / 32)

    (resume,) = read(trial)
    assert (resume.difference and resume.difference.step) == expected
    if expected is None:
        assert resume.verdict == "exact"
        assert resume.noise == pytest.approx(0.05, rel=0.1)
        assert "GPU's rounding" in str(resume)


def test_only_the_repeated_part_is_decoded(trial, monkeypatch):
    saved = 10 * CHUNK_POINTS + 5
    train(crash(trial, saved, saved + 10), saved + 1, 2 * saved)
    decoded, decode = [], resumes.decode_chunks
    monkeypatch.setattr(resumes, "decode_chunks", lambda c: decoded.extend(c) or decode(c))

    assert [(r.verdict, r.points) for r in read(trial)] == [("exact", 10)]
    assert len(decoded) == 2


def test_superseded_points_come_back_in_the_order_logged(trial):
    last = 2 * CHUNK_POINTS + 10
    writer = crash(trial, 4, last)
    writer.log(7, 1.0, "only_once")
    train(trial.attempt(), 5, 6, loss=off_from(5))
    read_back = client.get_trial(trial.id)

    assert read_back.series("loss").step.tolist() == [1, 2, 3, 4, 5, 6]
    whole = read_back.series("loss", superseded=True)
    assert whole.step.tolist() == [*range(1, last + 1), 5, 6]
    assert whole.value[[4, -2]].tolist() == [loss(5), 1.5 * loss(5)]
    assert read_back.series("only_once", superseded=True).value.tolist() == [1.0]


def test_changes_are_named_against_the_last_attempt_that_recorded_them(trial):
    machine = {"host": "a", "python": "3.11.1", "cpu": "Xeon", "gpus": [], "ranks": 1, "threads": 4}
    moved = machine | {"host": "b", "python": "3.12.0", "gpus": ["H100"] * 2, "ranks": 2}
    for facts, packages in ((machine, {"a": "1", "b": "1"}), (None, None), (moved, {"a": "2"})):
        writer = trial.attempt()
        if facts:
            writer.append(records.Provenance({"machine": facts}))
            writer.append(records.Packages(packages))

    silent, changed = read(trial)
    assert silent.changes == []
    assert list(map(str, changed.changes)) == [
        "Python 3.11.1 -> 3.12.0",
        "GPUs none -> [H100, H100]",
        "ranks 1 -> 2",
        "a 1 -> 2",
        "b 1 -> none",
    ]
    read_back = client.get_trial(trial.id)
    assert (read_back.packages, read_back.provenance) == (
        {"a": "1", "b": "1"},
        {"machine": machine},
    )
    assert [one.machine for one in read_back.attempts] == [machine, None, moved]


def test_a_script_that_turned_out_to_be_another_job_does_not_stand_for_the_trial(store):
    for version, outcome in (("1", "failed"), ("2", "refused"), ("1", "failed"), ("2", "refused")):
        resume = 1 if store.catalog.experiments() else False
        spec = scripts.begin(store, {"name": "job"}, {}, resume=resume)
        with contextlib.closing(Journal(store.home.journals, spec.uuid)) as journal:
            journal.append(records.Packages({"foo": version}))
        store.attempts.end_script(spec.uuid, records.Outcome(outcome), f"error {spec.number}")

    trial = client.get_trial(1)
    assert [(resume.attempt, resume.changes) for resume in trial.resumes] == [(3, [])]
    assert (trial.error, len(trial.attempts)) == ("error 3", 4)


def test_a_fork_has_its_own_environment_and_need_not_repeat_its_original(trial):
    for version, value in (("1", 0.5), ("2", 0.6), ("2", 0.6)):
        writer = trial.attempt()
        writer.append(records.Packages({"foo": version}))
        writer.log(1, value)
    assert verdicts(trial) == [(0, "differs", 1), (0, "exact", None)]
    assert client.get_trial(trial.id).packages == {"foo": "1"}

    with trial.store.database.writing() as connection:
        connection.execute(schema.experiments.update().values(provenance={forking.KEY: {}}))

    assert verdicts(trial) == [(0, "unchecked", None), (0, "exact", None)]
    assert client.get_trial(trial.id).packages == {"foo": "2"}
