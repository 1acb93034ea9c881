import pytest
from support import undeterred, wait_until

from undeterred import client
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.errors import UndeterredError
from undeterred.orchestration import continuing, control
from undeterred.service.submitting import submit

ENDLESS = {
    "searcher": {"max_length": {"batches": 10**9}},
    "hyperparameters": {"training_batch_seconds": 0.002},
    "scheduling_unit": 10,
}


@pytest.fixture
def store():
    made = Store()
    yield made
    for experiment in made.catalog.experiments():
        control.kill(made, experiment.id)


def create(store, project, *, test_mode=False, **settings):
    draft = Draft.read(project.config(**settings))
    return submit(store.home, draft, project.folder, slots=2, test_mode=test_mode)


def states(store, experiment_id=1):
    store.refresh()
    return [trial.state for trial in store.catalog.trials(experiment_id)]


def wait_for_training(store, trial_id=1, past=0):
    def has_trained():
        return (
            len(states(store)) >= trial_id and store.catalog.trial(trial_id).steps_completed > past
        )

    wait_until(has_trained)


def settled(store):
    wait_until(lambda: store.refresh() or store.catalog.experiment(1).state is not State.RUNNING)
    return store.catalog.experiment(1).state


def test_pause_and_activate_keep_one_curve_and_cancel_checkpoints(store, project):
    control.activate(store, create(store, project, **ENDLESS))
    control.activate(store, 1)
    wait_for_training(store)
    control.pause(store, 1)
    assert settled(store) is State.PAUSED
    (paused,) = store.checkpoints.of_trial(1)
    assert paused.step == store.catalog.trial(1).steps_completed

    control.activate(store, 1)
    wait_for_training(store, past=paused.step)
    control.cancel(store, 1)
    assert (settled(store), states(store)) == (State.CANCELED, [State.CANCELED])
    last = store.checkpoints.of_trial(1)[-1].step
    assert client.get_trial(1).series("loss").step.tolist() == list(range(1, last + 1))
    with pytest.raises(UndeterredError, match="already ended, as CANCELED"):
        control.activate(store, 1)


def test_kill_does_not_wait_for_a_checkpoint(store, project):
    control.activate(store, create(store, project, **ENDLESS))
    wait_for_training(store)
    control.kill(store, 1)
    assert (settled(store), store.checkpoints.of_trial(1)) == (State.CANCELED, [])


def test_a_paused_experiment_can_be_canceled(store, project):
    control.cancel(store, create(store, project))
    assert store.catalog.experiment(1).state is State.CANCELED


def test_killing_a_trial_or_raising_the_cap_lets_the_search_go_on(store, project):
    searcher = {"name": "random", "max_trials": 4, **ENDLESS["searcher"]}
    create(store, project, **{**ENDLESS, "searcher": searcher}, resources={"max_slots": 1})
    control.activate(store, 1)
    wait_for_training(store)
    control.kill_trial(store, 2)
    control.kill_trial(store, 1)
    wait_for_training(store, 3)
    assert states(store) == [State.CANCELED, State.CANCELED, State.RUNNING, State.QUEUED]
    continuing.configure(store, 1, ["resources.max_slots=2"])
    wait_for_training(store, 4)
    assert states(store)[2:] == [State.RUNNING] * 2


def test_continuing_trains_on_with_the_changed_config_even_after_a_stop_request(store, project):
    project.run(hyperparameters={"request_stop": True}, scheduling_unit=50)
    changes = ["searcher.max_length.batches=150", "hyperparameters.request_stop=false"]
    continuing.reopen(store, 1, overrides=changes, warn=print)
    undeterred("resume", 1)
    trial = client.get_trial(1)
    assert trial.hparams == {"request_stop": False}
    assert trial.series("loss").value.tolist() == [0.9**n for n in (1, 2, 3) for _ in range(50)]
    with pytest.raises(UndeterredError, match=r"another searcher\.metric"):
        continuing.reopen(store, 1, overrides=["searcher.metric=other"], warn=print)


def test_continuing_a_search_retries_only_what_failed(store, project):
    failing = {"fail_at_step": {"type": "categorical", "vals": [1, 99]}}
    project.run(searcher={"name": "grid"}, hyperparameters=failing)
    assert states(store) == [State.COMPLETED, State.ERROR]
    continuing.reopen(store, 1, warn=print)
    undeterred("resume", 1)
    assert states(store) == [State.COMPLETED] * 2
    assert [len(store.attempts.of_trial(trial_id)) for trial_id in (1, 2)] == [1, 2]


@pytest.mark.parametrize("pattern, restarts", [("Failing at step", 0), ("out of memory", 1)])
def test_a_log_policy_cancels_retries(store, project, pattern, restarts):
    policy = {"name": "hopeless", "pattern": pattern, "action": "cancel_retries"}
    project.run(
        hyperparameters={"fail_at_step": 1}, max_restarts=3, log_policies=[policy], check=False
    )
    trial = store.catalog.trial(1)
    assert (trial.restarts, trial.status) == (restarts, None if restarts else "hopeless")


@pytest.mark.parametrize("is_script", [False, True])
def test_test_mode_runs_one_batch_of_one_trial_and_keeps_no_checkpoint(store, project, is_script):
    project.write(
        "endless.py",
        """
        import itertools
        from undeterred import core

        with core.init() as context:
            for step in itertools.count(1):
                context.train.report_training_metrics(step, {"loss": 1})
                if context.preempt.should_preempt():
                    break
        """,
    )
    script = {"entrypoint": "python3 endless.py"} if is_script else {}
    create(store, project, test_mode=True, searcher={"name": "random", "max_trials": 5}, **script)
    undeterred("resume", 1)
    assert (states(store), store.checkpoints.of_trial(1)) == ([State.COMPLETED], [])
    assert client.get_trial(1).series("loss").step.tolist() == [1]
