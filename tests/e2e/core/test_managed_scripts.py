"""Core API scripts as the entrypoints of real experiments."""

import json
import signal
import socket

import pytest
from support import undeterred, wait_until

from undeterred import client

SCRIPT = "python3 train.py"
ON_TWO_RANKS = {
    "entrypoint": f"python3 -m determined.launch.torch_distributed {SCRIPT}",
    "resources": {"slots_per_trial": 2},
}


def points(name, group=None):
    series = client.get_trial(1).series(name, group)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))


def test_cluster_info_and_the_variables_describe_the_trial(project):
    project.write(
        "train.py",
        """
        import os
        import determined as det
        from determined.experimental import core_v2

        info = det.get_cluster_info()
        core_v2.init(config=core_v2.Config(name="ignored", hparams={"lr": 9}))
        core_v2.train.set_metadata({
            "info": {name: getattr(info, name) for name in dir(info) if name[0] != "_"}
            | {"trial": vars(core_v2.info.trial)},
            "variables": dict(os.environ),
        })
        """,
    )
    project.run(entrypoint=SCRIPT, name="own", hyperparameters={"lr": 0.5}, data={"rows": 3})
    info, variables = (client.get_trial(1).metadata[key] for key in ("info", "variables"))
    trial = info.pop("trial")
    assert info == {
        "master_url": "",
        "cluster_id": "local",
        "agent_id": socket.gethostname(),
        "slot_ids": [0],
        "task_id": "1.1",
        "allocation_id": "1.1.1",
        "session_token": "",
        "task_type": "TRIAL",
        "master_cert_name": None,
        "master_cert_file": None,
        "latest_checkpoint": None,
        "user_data": {"rows": 3},
        "container_addrs": ["127.0.0.1"],
        "container_slot_counts": [1],
        "container_rank": 0,
        "gpu_uuids": variables["CUDA_VISIBLE_DEVICES"].split(",") if info["gpu_uuids"] else [],
    }
    assert (trial["trial_id"], trial["experiment_id"], trial["_steps_completed"]) == (1, 1, 0)
    assert trial["hparams"] == json.loads(variables["DET_HPARAMS"]) == {"lr": 0.5}
    assert trial["_config"] == json.loads(variables["DET_EXPERIMENT_CONFIG"])
    assert trial["trial_seed"] == int(variables["DET_TRIAL_SEED"])
    names = ["DET_MASTER", "DET_TRIAL_ID", "DET_EXPERIMENT_ID", "DET_LATEST_CHECKPOINT"]
    assert [variables.get(name) for name in names] == ["", "1", "1", None]
    assert [experiment.name for experiment in client.list_experiments()] == ["own"]


@pytest.mark.parametrize("start", ["info.trial._steps_completed", "0"])
def test_a_restart_after_kill_9_gives_one_curve(project, start):
    project.write(
        "train.py",
        f"""
        import os
        import determined as det

        info = det.get_cluster_info()
        assert info.latest_checkpoint == os.environ.get("DET_LATEST_CHECKPOINT")
        attempt = info.trial._trial_run_id
        with det.core.init() as context:
            for step in range({start} + 1, 5):
                context.train.report_training_metrics(step, {{"attempt": attempt}})
                if step == 2:
                    with context.checkpoint.store_path({{"steps_completed": step}}):
                        pass
                if (attempt, step) == (1, 3):
                    with context.checkpoint.store_path({{"steps_completed": step}}):
                        os.kill(os.getpid(), 9)
        """,
    )
    project.run(entrypoint=SCRIPT, max_restarts=1)
    kept = 2 if start == "0" else 1
    assert points("attempt") == [(1, kept), (2, kept), (3, 2), (4, 2)]
    trial = client.get_trial(1)
    assert [report.trial_run_id for report in trial.iter_metrics("training")] == [kept, kept, 2, 2]
    assert {c.metadata["steps_completed"] for c in trial.list_checkpoints()} == {2}


@pytest.mark.parametrize("mode", ["WorkersAskChief", "ChiefOnly", "WorkersAskMaster"])
def test_ctrl_c_pauses_and_resume_carries_on(project, tmp_path, mode):
    project.write(
        "train.py",
        f"""
        import pathlib, time
        import determined as det

        ranks = det.core.DistributedContext.from_torch_distributed()
        mode = det.core.PreemptMode.{mode}
        may_ask = ranks.rank == 0 or mode.name != "ChiefOnly"
        with det.core.init(distributed=ranks, preempt_mode=mode) as context:
            if context.info.latest_checkpoint:
                assert not (may_ask and context.preempt.should_preempt())
                with context.checkpoint.restore_path(context.info.latest_checkpoint) as path:
                    print("restored", (path / str(ranks.rank)).read_text())
            else:
                pathlib.Path({str(tmp_path)!r}, f"waiting-{{ranks.rank}}").touch()
                while may_ask and not context.preempt.should_preempt():
                    time.sleep(0.01)
                metadata = {{"steps_completed": 7}}
                with context.checkpoint.store_path(metadata, shard=True) as (path, _):
                    (path / str(ranks.rank)).write_text(f"shard {{ranks.rank}}")
        """,
    )
    run = project.start(**ON_TWO_RANKS)
    wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2 or run.poll() is not None)
    run.send_signal(signal.SIGINT)
    output = run.communicate()[0]
    assert client.get_experiment(1).state.name == "PAUSED", output
    undeterred("resume", 1)
    trial = client.get_trial(1)
    assert (trial.state.name, trial.restarts) == ("COMPLETED", 0)
    for rank in (0, 1):
        assert any(f"restored shard {rank}" in line for line in trial.logs(rank_ids=[rank]))


@pytest.mark.parametrize(
    ("last_line", "state"),
    [("pass", "COMPLETED"), ("context.preempt.acknowledge_preemption_signal()", "PAUSED")],
)
def test_only_an_acknowledged_preemption_can_be_resumed(project, tmp_path, last_line, state):
    project.write(
        "train.py",
        f"""
        import pathlib, time
        import determined as det

        with det.core.init() as context:
            pathlib.Path({str(tmp_path)!r}, "waiting").touch()
            while not context.preempt.should_preempt(auto_ack=False):
                time.sleep(0.01)
            {last_line}
        """,
    )
    run = project.start(entrypoint=SCRIPT)
    wait_until(lambda: (tmp_path / "waiting").exists() or run.poll() is not None)
    run.send_signal(signal.SIGINT)
    output = run.communicate()[0]
    assert client.get_experiment(1).state.name == state, output


@pytest.mark.parametrize(("length", "unit"), [({"epochs": 3}, "Unit.EPOCHS"), (3, "None")])
def test_the_operation_has_the_configured_length(project, length, unit):
    project.write(
        "train.py",
        """
        import determined as det

        with det.core.init() as context:
            context.train.set_metadata({"unit": str(context.searcher.get_configured_units())})
            for operation in context.searcher.operations():
                context.train.report_training_metrics(operation.length, {"loss": 1})
                context.train.report_metrics("timing", 900, {"seconds": 1})
                operation.report_progress(operation.length)
                operation.report_completed(0.25)
            assert context.train.get_experiment_best_validation() == 0.25
        """,
    )
    project.run(entrypoint=SCRIPT, searcher={"max_length": length})
    assert client.get_trial(1).metadata == {"unit": unit}
    assert points("validation_error") == [(3, 0.25)]


def test_completing_an_operation_straight_after_a_restart_keeps_the_validations(project):
    project.write(
        "train.py",
        """
        import os
        import determined as det

        with det.core.init() as context:
            for operation in context.searcher.operations():
                if not context.info.latest_checkpoint:
                    for step in (1, 2):
                        context.train.report_validation_metrics(step, {"validation_error": step})
                    with context.checkpoint.store_path({"steps_completed": 2}):
                        pass
                    os._exit(1)
                operation.report_completed(2)
        """,
    )
    project.run(entrypoint=SCRIPT, max_restarts=1)
    assert points("validation_error") == [(1, 1), (2, 2)]


def test_what_a_managed_script_has_to_supply(project):
    project.write(
        "train.py",
        """
        import determined as det

        def show(call):
            try:
                call()
            except ValueError as error:
                print("refused:", error)

        show(det.core.init)
        with det.core.init(distributed=det.core.DummyDistributedContext()) as context:
            show(lambda: context.checkpoint.upload("."))
            show(lambda: list(context.searcher.operations()))
        """,
    )
    two_slots = {"slots_per_trial": 2}
    project.run(entrypoint=SCRIPT, searcher={"max_length": None}, resources=two_slots)
    refusals = client.get_trial(1).logs(search_text="refused:")
    needs = ["needs a DistributedContext", "must hold steps_completed", "needs searcher.max_length"]
    assert all(need in line for need, line in zip(needs, refusals, strict=True))


@pytest.mark.parametrize(
    "line",
    [
        "raise det.InvalidHP('too wide')",
        "context.train.report_early_exit(det.core.EarlyExitReason.INVALID_HP)",
    ],
)
def test_invalid_hyperparameters_on_one_rank_are_no_failure(project, line):
    project.write(
        "train.py",
        f"""
        import determined as det

        ranks = det.core.DistributedContext.from_torch_distributed()
        with det.core.init(distributed=ranks) as context:
            if ranks.rank == 1:
                {line}
            else:
                ranks.gather(None)
        """,
    )
    project.run(**ON_TWO_RANKS, max_restarts=2)
    trial = client.get_trial(1)
    assert (trial.state.name, trial.restarts) == ("COMPLETED", 0)
    assert trial.error in ("InvalidHP: too wide", "The trial reported INVALID_HP.")
