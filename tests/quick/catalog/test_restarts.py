"""What a restart hides, where default steps go on from, and what a fork keeps."""

import itertools
import random
import time

import pytest
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.ingestion import apply
from undeterred.catalog.runs import forking, scripts
from undeterred.journal import records
from undeterred.journal.records import Outcome
from undeterred.journal.spec import asked_for_checkpoint
from undeterred.link.base import open_link
from undeterred.tracking import Run

EPOCH = 4


@pytest.fixture(autouse=True)
def _a_clock_that_jumps_about(monkeypatch):
    now, rng = time.time(), random.Random(0)
    monkeypatch.setattr(time, "time", lambda: now + rng.uniform(-60, 60))
    monkeypatch.setattr(apply, "CHUNK_POINTS", 5)
    asked_for_checkpoint.clear()


def run_of(link):
    run = Run(link.trial_id, link)
    run._recorder.earlier_steps = link.earlier_steps()
    return run


def everything(store, trial_id):
    """All that shows of a trial, but for its times."""
    store.refresh()
    results = store.results
    curves = {key: results.series(trial_id, *key) for key in results.series_names(trial_id)}
    return {
        **{
            key: [*zip(s.step.tolist(), s.value.tolist(), strict=True)] for key, s in curves.items()
        },
        "reports": sorted((r.group, r.step, r.metrics) for r in results.reports(trial_id)),
        "media": [
            (m.title, m.step, store.media.data(m.id)) for m in store.media.of_trial(trial_id)
        ],
        "best": store.catalog.trial(trial_id).best_validation,
    }


def script(link, done, last, *, own_loop, saves_first, period, unit):
    """Yield between any two writes. Its values are those of the batch, in every attempt."""
    run = run_of(link)

    def validate(batch):
        link.append(records.Report("summary", batch, time.time(), {"epoch_loss": batch}))
        run.log({"by_default": batch}, group="validation")
        run.log({"by_default": batch}, group="test")
        link.append(records.Report("validation", batch // EPOCH, time.time(), {"m": -batch}))

    run.log({"parameters": 7}, step=0)
    yield
    if own_loop:
        link.append(records.LoopStarted())
    for batch in range(done + 1, last + 1):
        run.log({"by_default": batch})
        yield
        run.log({"by_tokens": batch}, step=batch * 4096, group="tokens")
        run.log({"by_epoch": batch}, step=(batch - 1) // EPOCH, group="epochs")
        if own_loop:
            run.log({"within_epoch": batch}, step=(batch - 1) % EPOCH + 1000, group="epochs")
        yield
        link.append(records.Report("training", batch, time.time(), {"loss": batch}))
        run.log_table("table", "s", [[batch], [batch]], step=batch * 4096)
        yield
        if batch % EPOCH == 0 and not saves_first:
            validate(batch)
            yield
        if batch % period == 0:
            folder = link.begin_checkpoint()
            if own_loop:
                link.append(records.StateCaptured(folder.name))
            replays_after = time.time() if own_loop else None
            link.commit_checkpoint(folder, batch // unit, 0.0, {"batch": batch}, replays_after)
        if batch % EPOCH == 0 and saves_first:
            validate(batch)
        yield


HABITS = [
    {"own_loop": True, "saves_first": False, "period": 3, "unit": 1},
    {"own_loop": False, "saves_first": False, "period": 6, "unit": 1},
    {"own_loop": False, "saves_first": False, "period": EPOCH, "unit": EPOCH},
    {"own_loop": False, "saves_first": True, "period": EPOCH, "unit": 1},
]


def carry_out(trial, habits, last, crashes=(), rng=None):
    for crash in (*crashes, None):
        link = trial.attempt()
        uuid = trial.row.checkpoint_uuid
        done = trial.store.checkpoints.get(uuid).metadata["batch"] if uuid else 0
        asked_for_checkpoint.set()
        for _ in itertools.islice(script(link, done, last, **habits), crash):
            if rng and rng.random() < 0.1:
                trial.store.ingester.ingest()


@pytest.mark.parametrize("habits", HABITS)
def test_a_script_that_crashes_anywhere_ends_like_its_unbroken_twin(make_trial, store, habits):
    twin = make_trial()
    carry_out(twin, habits, 14)
    for seed in range(3):
        rng, trial = random.Random(seed), make_trial()
        carry_out(trial, habits, 14, [rng.randrange(1, 40), rng.randrange(1, 20)], rng)
        assert everything(store, trial.id) == everything(store, twin.id)


@pytest.mark.parametrize("habits", HABITS)
def test_a_fork_has_what_its_original_had_at_the_checkpoint(make_trial, store, habits):
    twin, original = make_trial(), make_trial()
    carry_out(twin, habits, 12)
    carry_out(original, habits, 18, [30])
    (source,) = (c for c in original.checkpoints() if c.metadata["batch"] == 12)
    config = store.catalog.experiment(original.experiment_id).config
    fork = forking.copy_trial(store, source, {}, config, storage="checkpoints", snapshot="none")
    assert everything(store, fork) == everything(store, twin.id)

    twin.id, twin.experiment_id = fork, store.catalog.trial(fork).experiment_id
    carry_out(twin, habits, 18)
    assert everything(store, fork) == everything(store, original.id)


def test_a_background_save_covers_only_what_came_before_its_capture(trial):
    first = trial.attempt()
    first.log(64_000, 1.0)
    folder = first.begin_checkpoint()
    first.append(records.StateCaptured(folder.name))
    first.log(10, 2.0, name="once_stored")
    first.log(3, 2.0)
    trial.store.ingester.ingest()
    first.commit_checkpoint(folder, 10, time.time(), {}, time.time())
    trial.attempt()
    assert trial.series().step.tolist() == [64_000]
    assert trial.series("once_stored").step.tolist() == [10]


def test_a_script_that_resumes_from_its_own_file_loses_only_what_it_logs_again(trial):
    first = run_of(trial.attempt())
    for step in range(5):
        first.log({"counted": step})
        first.log({"m": 1, "never_again": 1}, step=10 * step, group="other")
        first.log_table("table", "s", [[step], [step]])
    second = run_of(trial.attempt())
    second.log({"counted": 5})
    second.log({"m": 2}, step=30, group="other")
    second.log_table("table", "s", [[5], [5]])
    assert trial.series("counted").step.tolist() == [*range(6)]
    assert trial.series("m", "other").value.tolist() == [1, 1, 1, 2]
    assert len(trial.series("never_again", "other")) == 5
    assert [item.step for item in trial.store.media.of_trial(trial.id)] == [0, 10, 20, 30, 40, 41]


def test_default_steps_carry_on_from_an_attempt_that_did_not_count_them(trial):
    first = run_of(trial.attempt())
    for step in range(3):
        first.log({"m": step})
    trial.store.ingester.ingest()
    with trial.store.database.writing() as connection:
        connection.execute(t.attempts.update().values(bookmark=None))
        connection.execute(t.chunks.update().values(sections=None))
    first._recorder.own_link.save(3)
    run_of(trial.attempt()).log({"m": 3})
    assert trial.series().step.tolist() == [0, 1, 2, 3]


def test_a_report_keeps_the_metrics_that_are_not_reported_again(trial):
    def report(link, step, **metrics):
        link.append(records.Report("validation", step, time.time(), metrics))

    first = trial.attempt()
    for step in (1, 2, 3):
        report(first, step, m=-step, slow=step)
    second = trial.attempt()
    assert trial.store.catalog.trial(trial.id).best_validation == -3
    report(second, 2, m=5)
    assert everything(trial.store, trial.id)["reports"] == [
        ("validation", 1, {"m": -1, "slow": 1}),
        ("validation", 2, {"m": 5, "slow": 2}),
        ("validation", 3, {"slow": 3}),
    ]
    assert trial.store.catalog.trial(trial.id).best_validation == -1
    with trial.store.database.reading() as connection:
        hidden = connection.execute(sa.select(t.reports).filter_by(hidden=True, step=3)).one()
    assert (hidden.metrics, hidden.attempt_id) == ({"m": -3}, trial.row.id - 1)


def test_a_report_that_only_repeats_a_logged_value_goes_like_its_point(trial):
    def report(link, step, value):
        no_points = {"m": records.Column(b"", b"", b"")}
        link.append(records.Report("validation", step, time.time(), {"m": value}, None, no_points))

    first = trial.attempt()
    for step in (1, 2, 3):
        report(first, step, -step)
    report(trial.attempt(), 2, 5)
    shown = everything(trial.store, trial.id)
    assert [metrics["m"] for _, _, metrics in shown["reports"]] == [-1, 5]
    assert shown["best"] == -1


def test_a_validation_that_is_done_again_need_not_beat_itself(trial):
    first = trial.attempt()
    first.save(10)
    first.report(10, 0.5, "validation")
    first.report(20, 0.25, "validation")
    second = trial.attempt()
    assert second.best_to_beat() == 0.25
    asked_for_checkpoint.set()
    assert second.best_to_beat() == 0.5
    second.report(20, 0.375, "validation")
    assert second.best_to_beat() == 0.375


def test_a_script_that_starts_over_keeps_its_checkpoints_without_the_new_scores(trial):
    for value in (1.0, 2.0):
        link = trial.attempt()
        for step in (1, 2):
            link.report(step, value, "validation")
            link.save(step)
    assert [c.validation for c in trial.checkpoints()] == [None, None, {"m": 2.0}, {"m": 2.0}]


@pytest.mark.parametrize(
    ("outcome", "steps"), [(Outcome.KILLED, [0, 1, 2]), (Outcome.COMPLETED, [0, 1, 2, 3, 2])]
)
def test_a_plain_run_is_restarted_only_if_it_was_interrupted(store, outcome, steps):
    spec = scripts.begin(store, {"name": "plain"}, {})
    for step in range(4):
        run_of(open_link(spec)).log({"m": 1}, step=step)
    store.attempts.end_script(spec.uuid, outcome)
    run_of(open_link(scripts.begin(store, {}, {}, resume=spec.trial_id))).log({"m": 2}, step=2)
    store.refresh()
    assert store.results.series(spec.trial_id, "training", "m").step.tolist() == steps
