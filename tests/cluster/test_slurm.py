"""What Slurm adds to the executors' contract, on a real cluster where that is the point."""

import json
import os
import re
import shlex
import subprocess

import pytest
from support import COMMAND, printed, undeterred, wait_until

from undeterred import client
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig
from undeterred.errors import UndeterredError
from undeterred.journal.records import Outcome

pytest.importorskip("submitit")

from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.provider import AllocationLost, ResourceRequest
from undeterred.orchestration.executors.slurm import commands, spool
from undeterred.orchestration.executors.slurm.allocation import Shape, Size
from undeterred.orchestration.executors.slurm.provider import SlurmProvider

pytestmark = pytest.mark.cluster

SLURM = ("--executor", "slurm")
ON_RANKS = "python3 -m determined.launch.torch_distributed python3 train.py"
DESCRIBE = """
    import json, os
    print(json.dumps(dict(os.environ)))
"""
REPORT = """
    import undeterred
    undeterred.core.init().train.report_validation_metrics(1, {"validation_error": 1})
"""


@pytest.fixture
def cluster(slurm_cluster):
    return slurm_cluster


def config_with(**settings):
    return ExperimentConfig.model_validate(
        {"searcher": {"name": "single", "metric": "loss"}, **settings}
    )


@pytest.fixture
def provide(cluster, project):
    """Makes providers in this process, for an experiment that never starts a trial."""
    opened = []
    client.create_experiment(project.config(), project.folder, paused=True)

    def make(**settings):
        store = Store()
        request = ResourceRequest(store.home, store.catalog.experiment(1), config_with(**settings))
        opened.append(SlurmProvider(request))
        return opened[-1]

    yield make
    for provider in opened:
        provider.close()


def attempts():
    store = Store()
    store.refresh()
    return store.attempts.of_trial(1)


def described(trial_id):
    return [json.loads(line) for line in printed(trial_id)]


def test_a_job_spans_two_nodes_as_asked_and_no_rank_opens_the_catalog(
    cluster, project, tmp_path, monkeypatch
):
    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "Ann's #1 store"))
    monkeypatch.delenv("OMP_NUM_THREADS")
    site = tmp_path / "site.yaml"
    site.write_text("defaults: {slurm: {slots_per_node: 1}}")
    monkeypatch.setenv("UNDETERRED_SITE", str(site))
    comment = f"it's\n$(touch {tmp_path}/ran) #"
    project.write(
        "train.py",
        """
        import json, os, sys
        opened = []
        sys.addaudithook(lambda event, what: event == "sqlite3.connect" and opened.append(what))
        import determined as det
        from undeterred import client, errors

        with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as c:
            nodes = c.distributed.allgather(os.environ["SLURMD_NODENAME"])
            if c.distributed.rank == 0:
                c.train.set_metadata({"nodes": nodes})
                c.train.report_validation_metrics(1, {"validation_error": 0.5})
                for version in (1, 2):
                    c.run.log_artifact("vocab", {"version": version})
                    with c.checkpoint.store_path({"steps_completed": version}) as (_, saved):
                        pass
                answers = [
                    c.train.get_metadata(),
                    c.train.get_experiment_best_validation(),
                    c.checkpoint.get_metadata(saved),
                ]
                c.checkpoint.delete(saved)
                for ask in (lambda: c.checkpoint.get_metadata(saved), lambda: client.get_trial(1)):
                    try:
                        ask()
                    except errors.UndeterredError as error:
                        answers.append(f"{type(error).__name__}: {error}")
                c.train.set_metadata({"answers": answers})
        names = ("GREETING", "SLURM_NTASKS", "OMP_NUM_THREADS")
        print(json.dumps([opened, *map(os.environ.get, names)]))
        """,
    )
    project.run(
        *SLURM,
        entrypoint=ON_RANKS,
        resources={"slots_per_trial": 2, "resource_pool": "main"},
        slurm={
            "sbatch_args": ["--time 7", f"--comment={comment}"],
            "setup": [
                'greet() { export GREETING="it\'s $1"; } # a remark',
                "greet 'two  words'",
                "export OMP_NUM_THREADS=3",
            ],
        },
    )

    assert described(1) == [[[], "it's two  words", None, "3"]] * 2
    nodes, best, metadata, deleted, refused = client.get_trial(1).metadata["answers"]
    assert (nodes, best, metadata) == ({"nodes": ["one", "two"]}, 0.5, {"steps_completed": 2})
    assert deleted.startswith("CheckpointNotFound: ")
    assert "cannot open the store, as its catalog is in SQLite" in refused
    assert client.get_trial(1).artifact("vocab").load() == {"version": 2}

    store = Store()
    (script,) = store.home.experiment(1).glob("slurm/*_submission.sh")
    job = cluster.run("scontrol", "show", "job", script.name.partition("_")[0])
    assert {"NumNodes=2", "TimeLimit=00:07:00", "Partition=main", "Requeue=0"} <= {*job.split()}
    assert f"Comment={comment}" in job
    assert not (tmp_path / "ran").exists()
    assert not [*store.home.experiment(1).glob("slurm/post-*"), *store.home.journals.iterdir()]


def test_a_trial_moves_to_a_new_job_on_a_warning_or_a_cancellation_with_no_restart(
    cluster, project, tmp_path, monkeypatch
):
    # Slurm shows nobody which signal a job has asked for, so sbatch is overheard.
    overheard = tmp_path / "bin/sbatch"
    overheard.parent.mkdir()
    overheard.write_text('#!/bin/sh\necho "$@" > "$0.heard"\nPATH=${PATH#*:} exec sbatch "$@"\n')
    overheard.chmod(0o755)
    monkeypatch.setenv("PATH", f"{overheard.parent}:{os.environ['PATH']}")
    project.write(
        "model.py",
        """
        import os, time
        from undeterred.harness import noop

        class Controller(noop.NoOpController):
            def train_for_step(self, *arguments):
                time.sleep(0.5 * (int(os.environ["DET_TRIAL_RUN_ID"]) < 3))
                return super().train_for_step(*arguments)

        class Trial(noop.NoOpTrial):
            trial_controller_class = Controller
        """,
    )
    supervisor = project.start(
        *SLURM, entrypoint="model:Trial", scheduling_unit=1, slurm={"warning_seconds": 45}
    )

    def job_once_training(attempt):
        def trained():
            found = attempts()
            steps = Store().attempts.last_steps(1).get("training", 0)
            return len(found) == attempt and steps > (found[-1].resumed_step or 0)

        wait_until(trained)
        return max(cluster.jobs(), key=int)

    first = job_once_training(1)
    (name,) = re.findall(r"--signal=(\w+)@45 ", overheard.with_suffix(".heard").read_text())
    cluster.run("scancel", f"--signal={name}", first)
    second = job_once_training(2)
    cluster.run("scancel", second)
    output, _ = supervisor.communicate(timeout=60)

    assert supervisor.returncode == 0, output
    assert first != second
    assert [a.outcome for a in attempts()] == [Outcome.PREEMPTED, Outcome.LOST, Outcome.COMPLETED]
    assert attempts()[1].resumed_step > 0
    assert Store().catalog.trial(1).restarts == 0
    loss = client.get_trial(1).series("loss")
    assert loss.value.tolist() == [0.9**step for step in range(1, 101)]


def test_a_waiting_job_says_why_and_is_cancelled_with_its_experiment_or_its_supervisor(
    cluster, project
):
    supervisor = project.start(*SLURM, slurm={"sbatch_args": ["--begin=now+1hour"]})
    (job,) = wait_until(cluster.jobs)
    reason = f"waiting for Slurm job {job} (BeginTime)"
    wait_until(lambda: Store().catalog.trial(1).status == reason)
    supervisor.kill()
    wait_until(lambda: not cluster.jobs())

    supervisor = project.start_command("resume", 1)
    wait_until(cluster.jobs)
    undeterred("experiment", "cancel", 1)
    supervisor.wait(60)
    assert not cluster.jobs()


def test_a_held_allocation_is_shared_out_in_steps_and_nothing_is_submitted(cluster, project):
    project.write("train.py", DESCRIBE + REPORT)
    config = project.config(
        entrypoint="python3 train.py",
        searcher={"name": "random", "max_trials": 2},
        slurm={"setup": ["export READY=yes"], "sbatch_args": ["--time=1"]},
    )
    run = shlex.join([*COMMAND, "run", str(config), str(project.folder)])
    # As in an interactive session, the supervisor's own step holds all that the job has.
    result = subprocess.run(
        ["srun", "--partition=gpus", "--gpus=2", "-c2", "sh", "-c", f"{run} --executor slurm"],
        capture_output=True,
        text=True,
        timeout=80,
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert "so this is ignored: slurm.sbatch_args" in result.stdout + result.stderr
    (first,), (second,) = described(1), described(2)
    assert first["SLURM_JOB_ID"] == second["SLURM_JOB_ID"]
    assert first["READY"] == "yes"
    assert not [*Store().home.experiment(1).glob("slurm/*_submission.sh")]
    # One step may be quick enough to carry both trials. Two steps never share a GPU.
    steps = {seen["SLURM_STEP_ID"] for seen in (first, second)}
    gpus = {seen["CUDA_VISIBLE_DEVICES"] for seen in (first, second)}
    assert len(gpus) == len(steps)
    assert gpus <= {"0", "1"}


def test_a_slot_is_a_gpu_where_the_partition_has_them_and_a_failed_node_is_a_loss(cluster, provide):
    resources = {"resource_pool": "gpus", "slots_per_trial": 2}
    slurm = {"gpu_type": "toy", "sbatch_args": ["--cpus-per-gpu=1"]}
    allocation = provide(resources=resources, slurm=slurm).allocate()
    ((node, said),) = wait_until(allocation.receive)
    ready = messages.decode_report(said)
    assert (node, ready.gpus, ready.slots, ready.cores) == (0, ["0", "1"], 2, 2)

    cluster.run("scontrol", "update", "NodeName=three", "State=DOWN", "Reason=test")
    try:
        with pytest.raises(AllocationLost):
            wait_until(lambda: allocation.receive() and False)
    finally:
        cluster.run("scontrol", "update", "NodeName=three", "State=RESUME")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"resources": {"resource_pool": "absent"}}, "sbatch refused the job: .*partition.*absent"),
        ({"slurm": {"sbatch_args": ["--colour=red"]}}, "unrecognized option '--colour=red'"),
        ({"slurm": {"sbatch_args": ["--time=2", "--hold"]}}, "time limit is 120 seconds"),
        (
            {"slurm": {"setup": ["true", "modul load cuda", "true"]}},
            "modul: command not found\nThis line of slurm.setup failed: modul load cuda$",
        ),
    ],
)
def test_a_job_that_can_never_work_is_an_error_and_not_a_loss(provide, settings, complaint):
    allocation = provide(**settings).allocate()
    with pytest.raises(UndeterredError, match=complaint):
        wait_until(allocation.receive)


def test_a_new_supervisor_cancels_the_jobs_that_an_earlier_one_left(cluster, provide):
    settings = {"slurm": {"sbatch_args": ["--hold"]}}
    provide(**settings).allocate()
    wait_until(cluster.jobs)
    provide(**settings)
    assert not cluster.jobs()


def test_a_node_notices_a_heartbeat_that_stands_still(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(spool.time, "monotonic", lambda: now)
    beat = tmp_path / "heartbeat"
    monitor, stopped = spool.HeartbeatMonitor(beat), []
    for content in "abbbc":
        now += spool.TIMEOUT_SECONDS * 0.6
        beat.write_text(content)
        stopped.append(monitor.has_stopped())
    assert stopped == [False, False, False, True, False]


def test_a_batch_that_is_seen_late_holds_back_only_its_senders_later_ones(tmp_path):
    box, first, second = (
        spool.SpoolReader(tmp_path),
        *(spool.SpoolWriter(tmp_path, name) for name in "01"),
    )
    for sender, message in ((first, b"a"), (first, b"b"), (second, b"c")):
        sender.send(spool.MessageBatch([message]))
    (tmp_path / "0.0").rename(tmp_path / ".unseen")
    assert box.collect() == [("1", spool.MessageBatch([b"c"]))]
    (tmp_path / ".unseen").rename(tmp_path / "0.0")
    assert box.collect() == [("0", spool.MessageBatch([b"a"])), ("0", spool.MessageBatch([b"b"]))]
    assert box.collect() == []


@pytest.mark.parametrize(
    "item", ["--nodes=2", "-N2", "-o log", "--sig=USR1@60", "--gres=tmp:1,gpu:2", "--requeue"]
)
def test_an_option_that_the_executor_sets_is_refused_by_name(item):
    name = re.match(r"--\w+|-\w", item)[0]
    with pytest.raises(UndeterredError, match=f"slurm.sbatch_args cannot have {name}: "):
        commands.sbatch_options([item])


def test_other_options_are_passed_on_one_to_an_item():
    written = ["--nodelist=a,b", "-t 5", '--constraint="x|y"', "--exclusive", "--gres=tmp:1"]
    passed = ["--nodelist=a,b", "-t5", "--constraint=x|y", "--exclusive", "--gres=tmp:1"]
    assert commands.sbatch_options(written) == passed
    with pytest.raises(UndeterredError, match="must be one option, such as --time=60, not '5'"):
        commands.sbatch_options(["--time", "5"])


@pytest.mark.parametrize(
    ("resources", "slurm", "shape"),
    [
        ({"slots_per_trial": 6}, {}, Shape(2, 3, on_gpus=True)),
        ({"slots_per_trial": 6}, {"slot_type": "cpu"}, Shape(1, 6, on_gpus=False)),
        ({"slots_per_trial": 6}, {"slots_per_node": 2}, Shape(3, 2, on_gpus=True)),
        ({"slots_per_trial": 6, "is_single_node": True}, {}, Shape(1, 6, on_gpus=True)),
        ({"slots_per_trial": 0.5}, {"slots_per_node": 4}, Shape(1, 1, on_gpus=True)),
        ({"slots_per_trial": 0}, {}, Shape(1, 0, on_gpus=False)),
    ],
)
def test_slots_are_spread_evenly_over_as_few_nodes_as_will_do(resources, slurm, shape):
    config = config_with(resources=resources, slurm=slurm)
    assert Shape.of(config, [Size(cores=32, gpus=4), Size(cores=8, gpus=0)]) == shape


def test_slots_that_cannot_be_spread_evenly_are_refused():
    config = config_with(resources={"slots_per_trial": 6}, slurm={"slots_per_node": 4})
    with pytest.raises(UndeterredError, match=r"\(6\) must be a multiple of slurm.slots_per_node"):
        Shape.of(config, [])
