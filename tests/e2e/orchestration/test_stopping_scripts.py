"""A searcher's stop reaches a script whether or not the script asks for it."""

import pytest
from support import printed

from undeterred import client

ASHA = {"name": "async_halving", "max_length": None, "time_metric": "batches", "max_time": 4}
ASHA |= {"num_rungs": 2, "max_concurrent_trials": 1}
LAUNCHED = "python3 -m undeterred.launch.torch_distributed python3 s.py"


@pytest.mark.parametrize(
    "entrypoint, slots",
    [
        ("python3 s.py", 1),
        ("python3 s.py && echo next", 1),
        (LAUNCHED, 2),
    ],
)
def test_one_that_never_asks_gets_sigterm_and_the_winner_finishes(project, entrypoint, slots):
    project.write(
        "s.py",
        """
        import itertools, os, signal, sys, time, undeterred
        from undeterred.core import DummyDistributedContext

        def save(*_):
            time.sleep(0.7)  # Longer than ranks have after one of them has failed.
            print("saved")
            sys.exit(143)

        trial = undeterred.get_cluster_info().trial.trial_id
        if os.environ.get("RANK", "0") != "0":
            sys.exit(time.sleep(0 if trial == 1 else 600))
        if trial == 2:
            signal.signal(signal.SIGTERM, save)
        with undeterred.core.init(distributed=DummyDistributedContext()) as context:
            for step in (1, 4) if trial == 1 else (1,):
                context.train.report_validation_metrics(step, {"validation_error": trial})
            for step in range(5, 55) if trial == 1 else itertools.count(2):
                context.train.report_metrics("test", step, {"accuracy": 1})
                time.sleep(0.05)
        print("tested")
        """,
    )
    searcher = {**ASHA, "max_trials": 3 if "&&" in entrypoint else 2}
    project.run(
        *("--slots", slots),
        entrypoint=entrypoint,
        searcher=searcher,
        resources={"slots_per_trial": slots},
        max_restarts=1,
    )
    trials = client.get_experiment(1).list_trials()
    assert {(trial.state.name, trial.restarts) for trial in trials} == {("COMPLETED", 0)}
    said = [printed(trial.id) for trial in trials]
    if "&&" in entrypoint:
        assert said == [["tested", "next"], ["saved"], []]
    else:
        assert said == [["tested"], ["saved"]]


@pytest.mark.parametrize(
    "steps, question", [((1,), "context.run.should_stop()"), ((2, 3), "asking.ask(context)")]
)
def test_one_that_first_asks_after_a_slow_save_or_seldom_is_not_signalled(project, steps, question):
    project.write("asking.py", "ask = lambda context: context.preempt.should_preempt()")
    project.write(
        "s.py",
        f"""
        import time, undeterred
        {"import asking" if "asking" in question else ""}

        with undeterred.core.init() as context:
            context.train.report_validation_metrics(1, dict(validation_error=1))
            time.sleep(1.2)
            for step in {steps}:
                context.run.log(dict(seconds_to_save=1.2), step=step)
                time.sleep(0.7)
            time.sleep(0.7 * (step > 1))
            print({question})
        """,
    )
    project.write(
        "stopper.py",
        """
        from undeterred import search

        class Stopper(search.Searcher):
            def start(self):
                return [search.Create(0)]

            def on_validation(self, event):
                return [search.Stop(0)]
        """,
    )
    project.run(entrypoint="python3 s.py", searcher={"name": "custom", "class": "stopper:Stopper"})
    assert printed(1) == ["True"]


def test_a_winner_that_dies_in_its_last_test_is_restarted(project):
    project.write(
        "s.py",
        """
        import undeterred

        with undeterred.core.init() as context:
            if not context.info.latest_checkpoint:
                context.train.report_validation_metrics(4, {"validation_error": 1})
                with context.checkpoint.store_path({"steps_completed": 4}):
                    pass
                assert context.preempt.should_preempt()
                raise MemoryError
            print("tested")
        """,
    )
    project.run(entrypoint="python3 s.py", searcher={**ASHA, "max_trials": 1}, max_restarts=1)
    assert printed(1) == ["tested"]
