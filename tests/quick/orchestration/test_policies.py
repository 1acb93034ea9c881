"""The supervisor's policies, with no process and no real time."""

import itertools
import math

import pytest
from quick.orchestration.simulation import Simulation

from undeterred.catalog.rows import Request, State
from undeterred.catalog.runs.supervision import Supervision
from undeterred.errors import StorageError, UndeterredError
from undeterred.journal import notes
from undeterred.journal.records import TRAINING, Outcome
from undeterred.orchestration.executors import messages

RANDOM = {"name": "random", "metric": "loss", "max_trials": 12, "max_concurrent_trials": 1}
ASHA = {**RANDOM, "name": "async_halving", "max_length": None, "max_trials": 2, "num_rungs": 2}
ASHA |= {"time_metric": "epochs", "max_time": 8}
LOST = messages.Finished(loss="The node has gone.")


@pytest.fixture
def sim(project):
    return Simulation(project)


def fails(attempt):
    yield attempt.print("CUDA out of memory")
    return 1


def succeeds(attempt):
    yield attempt.report(1, loss=attempt.trial)


def test_a_failed_trial_restarts_from_its_latest_checkpoint(sim):
    def program(attempt):
        yield attempt.checkpoint(10 * attempt.number)
        return int(attempt.number < 3)

    sim.submit(max_restarts=2)
    assert sim.run(program) is State.COMPLETED
    assert [attempt.spec.steps_completed for attempt in sim.attempts] == [0, 10, 20]
    assert sim.outcomes() == [Outcome.FAILED, Outcome.FAILED, Outcome.COMPLETED]
    assert sim.notices[-1].endswith("Restart 2 of 2.")


@pytest.mark.parametrize("most", [0, 2])
def test_a_trial_ends_in_error_after_max_restarts(sim, most):
    sim.submit(max_restarts=most)
    assert sim.run(fails) is State.ERROR
    assert (sim.trial.restarts, len(sim.attempts)) == (most, most + 1)
    assert sim.notices[-1] == "Trial 1 failed: CUDA out of memory"


@pytest.mark.parametrize(
    "outcome, state", [(Outcome.REFUSED, State.ERROR), (Outcome.INVALID_HP, State.COMPLETED)]
)
def test_a_failure_that_would_only_repeat_is_not_retried(sim, outcome, state):
    def program(attempt):
        yield attempt.record_end(outcome, "It cannot work.")
        return 1

    sim.submit(max_restarts=5)
    assert (sim.run(program), sim.outcomes()) == (state, [outcome])


def test_a_full_disk_pauses_the_experiment_and_costs_no_restart(sim):
    def program(attempt):
        yield attempt.record_end(Outcome.DISK_FULL, "The disk is full.")
        return 1

    sim.submit(max_restarts=5)
    with pytest.raises(StorageError, match="disk is full"):
        sim.run(program)
    assert (sim.experiment.state, sim.trial.restarts) == (State.PAUSED, 0)


def test_a_failing_startup_hook_ends_a_search_after_one_attempt(sim):
    sim.project.write("startup-hook.sh", "false")
    sim.submit(searcher={**RANDOM, "max_concurrent_trials": 4}, max_restarts=5)
    assert sim.run(fails, slots=4, is_prepared=False) is State.ERROR
    assert len(sim.attempts) == 1


@pytest.mark.parametrize(
    "policy, restarts, status",
    [
        ({"pattern": "out of mem", "action": "cancel_retries", "name": "OOM"}, 0, "OOM"),
        ({"pattern": "ECC error", "action": "cancel_retries"}, 1, None),
        ({"pattern": "^CUDA"}, 1, "log matched ^CUDA"),
    ],
)
def test_a_log_policy_labels_a_trial_and_may_cancel_its_retries(sim, policy, restarts, status):
    sim.submit(max_restarts=1, log_policies=[policy])
    assert sim.run(fails) is State.ERROR
    assert (sim.trial.restarts, sim.trial.status) == (restarts, status)


def test_lost_nodes_cost_no_restart_while_the_trial_makes_progress(sim):
    def program(attempt):
        yield attempt.checkpoint(attempt.number)
        return LOST if attempt.number <= 12 else 0

    sim.submit()
    assert sim.run(program) is State.COMPLETED
    assert (sim.outcomes(), sim.trial.restarts) == ([Outcome.LOST] * 12 + [Outcome.COMPLETED], 0)


def test_a_trial_that_keeps_losing_its_node_pauses_the_experiment(sim):
    def program(attempt):
        yield
        return LOST

    sim.submit()
    with pytest.raises(UndeterredError, match=r"keeps losing its node.*The node has gone"):
        sim.run(program)
    assert (sim.experiment.state, len(sim.attempts)) == (State.PAUSED, 11)


def test_a_trial_checkpoints_and_moves_off_a_draining_node(sim):
    def program(attempt):
        if attempt.number == 1:
            attempt.emit(messages.Draining())
            yield from attempt.checkpoint_when_preempted(7)

    sim.submit()
    assert sim.run(program) is State.COMPLETED
    assert sim.outcomes() == [Outcome.PREEMPTED, Outcome.COMPLETED]
    assert (sim.attempts[1].spec.steps_completed, sim.trial.restarts) == (7, 0)


@pytest.mark.parametrize("by_signal", [False, True])
def test_a_paused_search_starts_nothing_more_and_resumes_from_its_checkpoints(sim, by_signal):
    def program(attempt):
        if attempt.trial == 1:
            sim.press_ctrl_c() if by_signal else sim.request(Request.PAUSE)
        yield from attempt.checkpoint_when_preempted(attempt.trial)

    sim.submit(searcher={**RANDOM, "max_trials": 3, "max_concurrent_trials": 3})
    assert sim.run(program, slots=2) is State.PAUSED
    assert (sim.states(), len(sim.attempts)) == ([State.PAUSED] * 3, 2)
    assert sim.run(succeeds) is State.COMPLETED
    assert [attempt.spec.steps_completed for attempt in sim.attempts] == [1, 2, 0]


@pytest.mark.parametrize(
    "asked, outcome, checkpoints",
    [(Request.CANCEL, Outcome.PREEMPTED, 1), (Request.KILL, Outcome.KILLED, 0)],
)
def test_cancelling_waits_for_a_checkpoint_and_killing_does_not(sim, asked, outcome, checkpoints):
    def program(attempt):
        sim.request(asked)
        yield from attempt.checkpoint_when_preempted(5)

    sim.submit()
    assert sim.run(program) is State.CANCELED
    assert (sim.states(), sim.outcomes()) == ([State.CANCELED], [outcome])
    assert len(sim.store.checkpoints.of_trial(1)) == checkpoints


def test_killing_a_running_and_a_queued_trial_lets_the_search_go_on(sim):
    def program(attempt):
        if attempt.trial == 1:
            for trial_id in (1, 2):
                Supervision(sim.store, 1).request_kill(trial_id)
            yield from attempt.until("kill")
        yield from succeeds(attempt)

    sim.submit(searcher={**RANDOM, "max_trials": 3, "max_concurrent_trials": 3})
    assert sim.run(program) is State.COMPLETED
    assert sim.states() == [State.CANCELED, State.CANCELED, State.COMPLETED]
    assert [attempt.trial for attempt in sim.attempts] == [1, 3]


@pytest.mark.parametrize("configured, timeout", [(None, 3600), (1000, 1000)])
def test_a_trial_that_ignores_a_pause_is_killed_after_the_timeout(sim, configured, timeout):
    def program(attempt):
        sim.request(Request.PAUSE)
        yield from attempt.until("kill")

    sim.submit(preemption_timeout=configured)
    assert sim.run(program, tick=200) is State.PAUSED
    told = sim.attempts[0].told
    assert timeout < told["kill"] - told["preempt"] <= timeout + 200
    assert "did not stop within preemption_timeout" in sim.log()
    assert (sim.outcomes(), sim.trial.restarts) == ([Outcome.KILLED], 0)


def test_a_second_ctrl_c_kills_at_once(sim):
    def program(attempt):
        yield sim.press_ctrl_c()
        yield sim.press_ctrl_c()
        yield from attempt.until("kill")

    sim.submit()
    assert sim.run(program) is State.PAUSED
    assert sim.attempts[0].told == {"preempt": 1, "kill": 2}


def stopped_at_the_first_rung(sim, afterwards, tick):
    """Run a search whose second trial is stopped, and return what that trial was told."""

    def program(attempt):
        yield attempt.report(2, loss=attempt.trial, epochs=2)
        if attempt.trial == 2:
            return (yield from afterwards(attempt))

    assert sim.run(program, tick=tick) is State.COMPLETED
    assert (sim.states(), len(sim.attempts)) == ([State.COMPLETED] * 2, 2)
    return sim.attempts[1].told


def trains_on(attempt):
    for step in itertools.count(3):
        yield attempt.report(step, TRAINING, loss=1)


@pytest.mark.parametrize("timeout, grace", [(None, 30), (10, 10)])
def test_a_stopped_script_that_trains_on_is_terminated_and_then_killed(sim, timeout, grace):
    sim.submit(searcher=ASHA, preemption_timeout=timeout)
    told = stopped_at_the_first_rung(sim, trains_on, tick=2)
    assert told["terminate"] - told["preempt"] < 10
    assert grace < told["kill"] - told["terminate" if timeout is None else "preempt"] <= grace + 2
    assert "did not stop within its grace period" in sim.log(2)


def test_a_silent_stopped_script_is_terminated_after_ten_seconds_and_has_not_failed(sim):
    def silent(attempt):
        yield from attempt.until("terminate")
        return 143

    sim.submit(searcher=ASHA)
    told = stopped_at_the_first_rung(sim, silent, tick=2)
    assert 10 < told["terminate"] - told["preempt"] <= 14
    assert sim.outcomes(2) == [Outcome.PREEMPTED]


@pytest.mark.parametrize("has_asked", [False, True])
def test_a_stopped_script_that_can_ask_has_the_whole_preemption_timeout(sim, has_asked):
    def slow(attempt):
        attempt.emit(messages.Noted({notes.ASKS: b""} if has_asked else {}))
        yield from trains_on(attempt)

    script = "" if has_asked else "context.preempt.should_preempt()"
    sim.submit(script, searcher=ASHA, preemption_timeout=100)
    told = stopped_at_the_first_rung(sim, slow, tick=20)
    assert "terminate" not in told
    assert told["kill"] - told["preempt"] == 120


def test_a_stopped_script_may_save_for_long_before_it_first_asks(sim):
    def saves_and_asks(attempt):
        yield from range(5)
        yield attempt.emit(messages.Noted({notes.ASKS: b""}))
        yield from attempt.checkpoint_when_preempted(2)

    sim.submit("context.run.should_stop()", searcher=ASHA)
    assert stopped_at_the_first_rung(sim, saves_and_asks, tick=20).keys() == {"preempt"}


def test_a_validation_that_comes_in_two_calls_is_judged_once_it_is_whole(sim):
    def program(attempt):
        attempt.report(2, epochs=2)
        yield from range(3)
        yield attempt.report(2, loss=1)

    sim.submit(searcher={**ASHA, "max_trials": 1})
    assert sim.run(program) is State.COMPLETED
    assert (sim.attempts[0].told, sim.trial.stop_step) == ({}, None)


def test_a_script_at_its_full_length_may_take_any_time_to_finish(sim):
    def program(attempt):
        attempt.report(8, loss=1, epochs=8)
        yield from range(5)

    sim.submit(searcher={**ASHA, "max_trials": 1})
    assert sim.run(program, tick=10_000) is State.COMPLETED
    assert (sim.attempts[0].told.keys(), sim.outcomes()) == ({"preempt"}, [Outcome.COMPLETED])


@pytest.mark.parametrize(
    "report, status, trials, said",
    [
        ({"val_loss": 1}, 0, 2, "Did you mean 'val_loss'?"),
        ({"group": TRAINING, "loss": 1}, 0, 3, "set searcher.metric to training.loss"),
        ({"acc": 1}, 1, 3, "these series: validation.acc."),
        ({"loss": math.nan}, 0, 10, "was NaN or infinite"),
    ],
)
def test_a_search_that_never_sees_its_metric_ends_early(sim, report, status, trials, said):
    def program(attempt):
        yield attempt.report(1, **report)
        return status

    sim.submit(searcher=RANDOM)
    assert (sim.run(program), len(sim.attempts)) == (State.ERROR, trials)
    assert said in sim.experiment.error


def test_a_trial_is_killed_if_asha_never_sees_its_time_metric(sim):
    def program(attempt):
        for step in range(1, 102):
            attempt.report(step, loss=1, epoch=step)
        yield from attempt.until("kill")

    sim.submit(searcher=ASHA)
    assert (sim.run(program), sim.outcomes()) == (State.ERROR, [Outcome.KILLED])
    assert "searcher.time_metric, 'epochs'" in sim.experiment.error


def test_trials_that_fail_before_validating_do_not_count_against_the_metric(sim):
    sim.submit(searcher={**RANDOM, "max_trials": 5})
    state = sim.run(lambda attempt: (fails if attempt.trial < 5 else succeeds)(attempt))
    assert (state, sim.states()) == (State.COMPLETED, [State.ERROR] * 4 + [State.COMPLETED])
