"""Scripts that no supervisor runs: `core.init` on its own, and `core_v2`."""

import sys

import pytest

import undeterred
from undeterred import client, core
from undeterred.experimental import core_v2


@pytest.fixture(autouse=True)
def sys_exit_is_put_back(monkeypatch):
    monkeypatch.setattr("sys.exit", sys.exit)


def test_a_plain_script_has_no_cluster_and_is_never_preempted(context):
    assert undeterred.get_cluster_info() is None and context.info is None
    assert context.preempt.should_preempt() is False
    assert context.searcher.get_configured_units() is None
    assert context.train.get_experiment_best_validation() is None


def test_its_one_operation_must_be_completed_once(context):
    with pytest.raises(RuntimeError, match="must call report_completed"):
        list(context.searcher.operations())
    for operation in context.searcher.operations():
        assert operation.length == 1
        operation.report_completed(0.5)
        with pytest.raises(RuntimeError, match="only once"):
            operation.report_completed(0.5)


def test_what_only_the_chief_may_call(on_ranks):
    def train(ranks):
        with core.init(distributed=ranks, preempt_mode=core.PreemptMode.ChiefOnly) as context:
            operation = next(context.searcher.operations())
            refused = 0
            for call in (
                context.preempt.should_preempt,
                lambda: operation.report_progress(1),
                lambda: operation.report_completed(1),
                lambda: next(context.searcher.operations(core.SearcherMode.ChiefOnly)),
            ):
                try:
                    call()
                except RuntimeError as error:
                    refused += "Only the chief" in str(error)
            return refused

    assert on_ranks(2, train) == [0, 4]


def test_invalid_hyperparameters_end_the_script_with_success(caplog):
    with pytest.raises(SystemExit) as caught, core.init():
        raise undeterred.InvalidHP("too wide")
    assert caught.value.code == 0 and "InvalidHP: too wide" in caplog.text
    assert client.get_trial(1).state.name == "COMPLETED"


def test_a_context_closed_by_hand_takes_the_error():
    context = core.init()
    context.start()
    context.close(ValueError, ValueError("broken"), None)
    trial = client.get_trial(1)
    assert (trial.state.name, trial.error) == ("ERROR", "ValueError: broken")


def test_a_context_that_is_left_open_ends_with_its_script(script):
    script("import undeterred\nundeterred.core.init().train.report_training_metrics(1, {'a': 1})")
    assert client.get_trial(1).state.name == "COMPLETED"


@pytest.mark.parametrize(
    ("last_lines", "state", "error"),
    [
        ("", "COMPLETED", None),
        ("sys.exit(0)", "COMPLETED", None),
        ("try: sys.exit(1)\nexcept SystemExit: pass", "COMPLETED", None),
        ("if os.fork() == 0: sys.exit(1)\nos.wait()", "COMPLETED", None),
        ("1 / 0", "ERROR", "ZeroDivisionError"),
        ("try: sys.exit(1)\nfinally: print()", "ERROR", "SystemExit: 1"),
        ("raise KeyboardInterrupt", "CANCELED", None),
        ("os.kill(os.getpid(), 9)", "ERROR", "vanished"),
    ],
)
def test_core_v2_records_how_the_script_ended_and_loses_nothing(script, last_lines, state, error):
    script(
        "import os, sys\n"
        "from undeterred.experimental import core_v2\n"
        "core_v2.init()\n"
        f"core_v2.train.report_training_metrics(1, {{'loss': 0.5}})\n{last_lines}"
    )
    trial = client.get_trial(1)
    assert trial.state.name == state
    assert error in trial.error if error else trial.error is None
    assert trial.series("loss").value.tolist() == [0.5]


def test_core_v2_records_its_config(tmp_path):
    config = core_v2.Config(
        name="digits",
        hparams={"lr": 0.1},
        data={"rows": 3},
        labels=["a"],
        project="vision",
        checkpoint_storage=str(tmp_path / "kept"),
        searcher={"name": "single", "metric": "accuracy", "smaller_is_better": False},
    )
    core_v2.init(config=config)
    assert (core_v2.info.trial.hparams, core_v2.info.user_data) == ({"lr": 0.1}, {"rows": 3})
    for step, accuracy in enumerate([0.5, 0.9, 0.7]):
        core_v2.train.report_validation_metrics(step, {"accuracy": accuracy})
    assert core_v2.train.get_experiment_best_validation() == 0.9
    with core_v2.checkpoint.store_path() as (path, _):
        assert path.parent == tmp_path / "kept"
    assert core_v2.url_reverse_webui_exp_view() == "undeterred experiment describe 1"
    core_v2.close()
    experiment = client.get_experiment(1)
    assert (experiment.name, set(experiment.labels)) == ("digits", {"a"})
    assert (experiment.state.name, client.get_trial(1).hparams) == ("COMPLETED", {"lr": 0.1})
    assert experiment.project_id == client.get_workspace("Uncategorized").get_project("vision").id
    with pytest.raises(AttributeError, match=r"Call core_v2\.init\(\) first"):
        core_v2.train.set_status("late")


def test_external_ids_group_and_continue_trials():
    def visit(experiment, trial, steps):
        ids = core_v2.UnmanagedConfig(external_experiment_id=experiment, external_trial_id=trial)
        with core_v2.init_context(defaults=core_v2.DefaultConfig(name="n"), unmanaged=ids) as run:
            for step in steps:
                run.train.report_training_metrics(step, {"first": steps[0]})
            with run.checkpoint.store_path({"steps_completed": steps[-1]}) as (_, saved):
                pass
        return (
            run.info.trial.experiment_id,
            run.info.trial.trial_id,
            run.info.latest_checkpoint,
            saved,
        )

    *first, saved = visit("sweep", "a", [1, 2, 3])
    assert first == [1, 1, None]
    assert visit("sweep", "b", [1])[:3] == (1, 2, None)
    assert visit("other", "a", [1])[:3] == (2, 3, None)
    assert visit("sweep", "a", [3, 4])[:3] == (1, 1, saved)
    series = client.get_trial(1).series("first")
    assert (series.step.tolist(), series.value.tolist()) == ([1, 2, 3, 4], [1, 1, 3, 3])


def test_an_external_trial_id_needs_its_experiment():
    with pytest.raises(ValueError, match="needs an external_experiment_id"):
        core_v2.init(config=core_v2.Config(external_trial_id="a"))
