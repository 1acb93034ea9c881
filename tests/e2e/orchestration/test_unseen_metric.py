"""A search that cannot rank its trials ends in error, and one that can is left alone."""

import pytest

from undeterred import client
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise
from undeterred.service.submitting import submit

RANDOM = {"name": "random", "metric": "loss", "max_trials": 12, "max_concurrent_trials": 1}
ASHA = {**RANDOM, "name": "async_halving", "max_length": None, "num_rungs": 2}
ASHA |= {"time_metric": "epochs", "max_time": 8}


def search(project, body, searcher):
    """Return the experiment's final state, its error, and how many of its trials were started."""
    project.write(
        "s.py",
        f"""
        import itertools, math, time, undeterred
        trial = undeterred.get_cluster_info().trial.trial_id
        with undeterred.core.init() as context:
            validate = context.train.report_validation_metrics
            train = context.train.report_training_metrics
            steps = itertools.takewhile(
                lambda _: not (time.sleep(0.002) or context.preempt.should_preempt()),
                itertools.count(1),
            )
            {body}
        """,
    )
    store = Store()
    resources = {"slots_per_trial": 0}
    config = project.config(entrypoint="python3 s.py", searcher=searcher, resources=resources)
    state = supervise(store, submit(store.home, Draft.read(config), project.folder), Observer())
    started = sum(bool(store.attempts.of_trial(trial.id)) for trial in store.catalog.trials(1))
    return state, store.catalog.experiment(1).error, started


@pytest.mark.parametrize(
    "body, searcher, trials, said",
    [
        ("validate(1, {'val_loss': 1})", RANDOM, 2, "Did you mean 'val_loss'?"),
        ("train(1, {'loss': 1})", RANDOM, 3, "set searcher.metric to training.loss"),
        ("validate(1, {'loss': [1, 2]})", {**RANDOM, "max_trials": 1}, 1, "as one number"),
        ("validate(1, {'acc': 1}); 1 / 0", RANDOM, 3, "these series: validation.acc."),
        ("validate(1, {'loss': math.nan})", RANDOM, 10, "was NaN or infinite"),
        ("[validate(n, {'los': 1, 'epochs': n}) for n in steps]", ASHA, 2, "'loss'. They"),
        ("[validate(n, {'loss': 1, 'epoch': n}) for n in steps]", ASHA, 1, "time_metric, 'epochs'"),
        ("[train(n, {'loss': 1, 'epochs': n}) for n in steps]", ASHA, 1, "training.epochs"),
    ],
)
def test_a_blind_search_stops_early_and_says_what_it_saw(project, body, searcher, trials, said):
    state, error, started = search(project, body, searcher)
    assert (state, started) == (State.ERROR, trials)
    assert said in error
    assert State.QUEUED not in {trial.state for trial in Store().catalog.trials(1)}


def test_quick_trials_without_the_metric_do_not_end_a_slower_one_that_has_it(project):
    body = (
        "validate(1, {'acc': 1})\n"
        "            done = lambda: undeterred.client.get_trial(4).state.name == 'COMPLETED'\n"
        "            while trial == 1 and not done(): time.sleep(0.05)\n"
        "            if trial in (1, 5, 6): validate(2, {'loss': trial})"
    )
    searcher = {**RANDOM, "max_trials": 6, "max_concurrent_trials": 4}
    body = "import undeterred.client; " + body
    assert search(project, body, searcher) == (State.COMPLETED, None, 6)
    assert client.get_trial(1).series("loss").value.tolist() == [1]


def test_failures_and_invalid_trials_say_nothing_of_the_metric(project):
    body = (
        "if trial < 7: raise (ValueError if trial % 2 else undeterred.InvalidHP)()\n"
        "            validate(1, {'loss': 1})"
    )
    assert search(project, body, {**RANDOM, "max_trials": 4}) == (State.COMPLETED, None, 7)


def test_trials_that_diverge_before_they_validate_say_nothing_of_the_metric(project):
    body = "train(1, {'loss': math.nan}) if trial < 4 else validate(1, {'loss': 1})"
    assert search(project, body, {**RANDOM, "max_trials": 4}) == (State.COMPLETED, None, 4)


def test_a_script_may_log_by_batch_and_validate_by_epoch(project):
    body = "[train(n, {'loss': 1}) for n in range(50)]; time.sleep(1.5); validate(1, {'loss': 1})"
    searcher = {**ASHA, "time_metric": "batches", "max_trials": 1}
    assert search(project, body, searcher) == (State.COMPLETED, None, 1)
