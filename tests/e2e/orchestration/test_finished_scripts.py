"""What finished while its supervisor was away is not run again, and nothing else passes for it."""

import signal

import psutil
import pytest
from support import is_gone, undeterred, wait_until

from undeterred import client
from undeterred.catalog.rows import State
from undeterred.catalog.runs.supervision import NewTrial, Supervision
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.errors import CatalogUnreachable
from undeterred.journal.files import Journal
from undeterred.journal.records import Exited, Outcome, Scalars
from undeterred.journal.spec import AttemptSpec
from undeterred.launch import orphans
from undeterred.orchestration.supervising.attempt import RunningAttempt
from undeterred.orchestration.supervising.entry_code import EntryCode
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise
from undeterred.service.submitting import submit

SCRIPT = """
import os, pathlib, sys, time, undeterred

info = undeterred.get_cluster_info()
fate, is_first = info.trial.hparams["fate"], os.environ["DET_TRIAL_RUN_ID"] == "1"
pathlib.Path("runs").open("a").write("x")
with undeterred.core.init() as context:
    context.train.report_validation_metrics(1, {"validation_error": 0.1 if is_first else 0.9})
    pathlib.Path("ready").touch()
    while is_first and (fate == "runs on" or not pathlib.Path("go").exists()):
        time.sleep(0.02)
    context.preempt.should_preempt()
pathlib.Path("closed").touch()
if is_first and fate == "is leaving":
    while not pathlib.Path("orphaned").exists():
        time.sleep(0.02)
    print("Nobody reads this.")
sys.exit(is_first and fate == "fails")
"""
RUNS = {"finishes": 1, "is leaving": 1, "fails": 2, "is paused": 2, "runs on": 2, "first of two": 2}


def test_only_a_script_that_finished_is_spared_a_second_run(project, home):
    project.write("s.py", SCRIPT)
    hanging = 'test $DET_TRIAL_RUN_ID = 2 || case "$DET_HPARAMS" in *two*) sleep 600;; esac'
    supervisor = project.start(
        entrypoint=f"python3 s.py && ({hanging})",
        searcher={"name": "grid"},
        hyperparameters={"fate": {"type": "categorical", "vals": [*RUNS]}},
        resources={"slots_per_trial": 0},
    )
    wait_until(lambda: len([*home.glob("trials/*/work/ready")]) == len(RUNS))
    store = Store()
    ids = {trial.hparams["fate"]: trial.id for trial in store.catalog.trials(1)}
    work = {fate: store.home.trial(trial_id) / "work" for fate, trial_id in ids.items()}
    (server,) = psutil.Process(supervisor.pid).children()
    with store.database.writing():  # So that it is not suspended with the write lock.
        supervisor.send_signal(signal.SIGSTOP)
    AttemptSpec.load(store.home.attempt_spec(ids["is paused"], 1)).preemption_flag.touch()
    for folder in work.values():
        (folder / "go").touch()
    wait_until(lambda: len([*home.glob("trials/*/work/closed")]) == len(RUNS) - 1)
    wait_until(lambda: len(server.children()) == 3)
    supervisor.kill()
    supervisor.wait()
    wait_until(lambda: sum(map(orphans.is_alive, server.children())) == 2)
    (work["is leaving"] / "orphaned").touch()
    wait_until(lambda: is_gone(server.pid))

    undeterred("resume", 1)
    assert {fate: len((folder / "runs").read_text()) for fate, folder in work.items()} == RUNS
    for fate, runs in RUNS.items():
        trial = client.get_trial(ids[fate])
        assert (trial.state.name, trial.restarts) == ("COMPLETED", 0)
        assert trial.series("validation_error").value.tolist() == [0.1 if runs == 1 else 0.9]


@pytest.mark.parametrize("slots", [1, 2])
def test_a_trial_that_finished_as_its_catalog_was_lost(project, monkeypatch, slots):
    def outage(_):
        monkeypatch.setattr(RunningAttempt, "result", result)
        raise CatalogUnreachable("The catalog is away.")

    store, result = Store(), RunningAttempt.result
    monkeypatch.setattr(RunningAttempt, "result", outage)
    draft = Draft.read(project.config(resources={"slots_per_trial": slots}))
    experiment_id = submit(store.home, draft, project.folder, slots=slots)
    assert supervise(store, experiment_id, Observer()) is State.COMPLETED
    assert [attempt.outcome for attempt in store.attempts.of_trial(1)] == [Outcome.COMPLETED]


def test_every_node_must_have_finished():
    store = Store()
    experiment_id = store.catalog.create_experiment({"name": "two nodes"})
    attempt = store.attempts.start(store.catalog.add_trial(experiment_id, 0, {}, 1))
    store.attempts.release(experiment_id, State.PAUSED)
    states = []
    for node in (1, 0):
        journal = Journal(store.home.journals, attempt.uuid)
        journal.append(Exited(node, 2, Outcome.COMPLETED))
        journal.close()
        store.refresh()
        Supervision(store, experiment_id).complete_finished()
        states.append(store.catalog.trial(attempt.trial_id).state)
    assert states == [State.PAUSED, State.COMPLETED]


def test_a_shell_does_not_hide_a_crash_but_may_recover_from_one(project):
    project.write(
        "s.py",
        """
        import os, sys, undeterred
        try:
            with undeterred.core.init():
                if "killed" in sys.argv:
                    os.kill(os.getpid(), 9)
                1 / int(sys.argv[1])
        except ZeroDivisionError:
            if "exits" in sys.argv:
                sys.exit(1)
            if "caught" not in sys.argv:
                raise
        """,
    )
    store, states = Store(), []
    failing = ("0 | tee log", "0 exits; echo done", "1 killed 2>&1 | tee log")
    for command in (*failing, "0 || true", "0; python3 s.py 0 caught | tee log"):
        draft = Draft.read(project.config(entrypoint=f"python3 s.py {command}"))
        states.append(supervise(store, submit(store.home, draft, project.folder), Observer()))
    assert states == [State.ERROR] * 3 + [State.COMPLETED] * 2
    draft = Draft.read(project.config(entrypoint=["python3", "s.py", "1", "no | pipe"]))
    assert (
        supervise(store, submit(store.home, draft, project.folder), Observer()) is State.COMPLETED
    )
    assert "ZeroDivisionError" in store.attempts.of_trial(1)[0].error


@pytest.mark.parametrize(
    "text, if_it_exits, if_it_is_killed",
    [
        ("python3 train.py", False, False),
        ("python3 driver.py | tee log", False, False),
        ("python3 -m pkg.train --amp true \\\n  2>&1 | tee log", True, True),
        ("cd x || exit 1\ntimeout 9 python3 train.py  # || true\n\nls", True, False),
        ("python3 train.py | tee log || true", False, False),
        ("python3 train.py\nexit 0", False, False),
        ("python3 train.py\nif [ $? = 3 ]; then ls; fi", False, False),
        ("if ! python3 train.py; then ls; fi", False, False),
    ],
)
def test_a_shell_may_tolerate_a_failure_on_purpose(project, text, if_it_exits, if_it_is_killed):
    project.write("run.sh", text)
    project.write("train.sh", "python3 train.py || true")
    store, draft = Store(), Draft.read(project.config(entrypoint="sh run.sh"))
    saved = store.catalog.experiment(submit(store.home, draft, project.folder)).snapshot
    for entrypoint in (text, "sh run.sh"):
        code = EntryCode(store.home, saved, entrypoint)
        assert code.overlooks("train", 1) is if_it_exits
        assert code.overlooks("train", None) is if_it_is_killed


def test_one_that_was_told_to_leave_is_complete_only_at_its_searchers_stop():
    store = Store()
    log = Supervision(store, store.catalog.create_experiment({"name": "stopped at 10"}))
    (trial_id,) = log.record_search([], [NewTrial(0, {}, 1)], {0: 10})
    states = []
    for step, outcome in ((10, None), (5, Outcome.PREEMPTED), (10, Outcome.PREEMPTED)):
        journal = Journal(store.home.journals, store.attempts.start(trial_id).uuid)
        journal.append(Scalars("training", step, 0.0, {f"loss {step}": 1.0}))
        if outcome:
            journal.append(Exited(0, 1, outcome))
        journal.close()
        store.attempts.release(1, State.PAUSED)
        states.append(store.catalog.trial(trial_id).state)
    assert states == [State.PAUSED, State.PAUSED, State.COMPLETED]
