"""The launchers on their own, and as the entrypoints of experiments."""

import os
import signal
import subprocess
import sys

import pytest
from support import NO_OP, is_gone, wait_until

from undeterred import client

LAUNCHER = "python3 -m determined.launch.torch_distributed"
TWO_SLOTS = {"slots_per_trial": 2}
TWO_RANKS = ("--nproc_per_node=2", "--")


def command(launcher, *arguments):
    return [sys.executable, "-m", f"undeterred.launch.{launcher}", *map(str, arguments)]


def launch(*words, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        command(*words), capture_output=True, text=True, timeout=120, env=environment
    )


def recorded_pids(folder):
    return [int(path.suffix[1:]) for path in folder.glob("pid.*")]


def test_each_rank_has_torchruns_variables_and_tagged_output():
    names = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $DET_CHIEF_IP $USE_TORCH_DISTRIBUTED"
    result = launch("torch_distributed", *TWO_RANKS, "sh", "-c", f"echo {names}; printf end >&2")
    assert sorted(result.stdout.splitlines()) == [
        "[rank=0] 0 0 2 2 127.0.0.1 True",
        "[rank=1] 1 1 2 2 127.0.0.1 True",
    ]
    assert sorted(result.stderr.splitlines()) == ["[rank=0] end", "[rank=1] end"]


def test_options_that_do_nothing_are_named():
    options = ("--nproc-per-node", "auto", "--max_restarts", "3", "--")
    result = launch("torch_distributed", *options, "echo", "ran", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (0, "[rank=0] ran\n")
    assert "ignores --max_restarts 3." in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["torch_distributed"], "A launcher takes"),
        (["torch_distributed", "--nproc_per_node=0", "--", "true"], "must be at least 1"),
        (["torch_distributed", "no-such-program"], "Cannot run no-such-program"),
        (["torch_distributed", "--trial", NO_OP], "only as an experiment's entrypoint"),
        (["deepspeed", *TWO_RANKS, "--trial", "a:B"], "DeepSpeedTrial is not supported"),
        (["tensorflow", "no-such-program"], "Cannot run no-such-program"),
        (["wrap_rank", "NOT_SET", "--", "true"], "NOT_SET is neither a rank nor"),
    ],
)
def test_mistakes_are_explained(words, message):
    result = launch(*words)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["Horovod", "DeepSpeed"])
def test_other_launchers_start_ranks_for_torch_distributed_with_a_notice(name):
    result = launch(name.lower(), *TWO_RANKS, "sh", "-c", "echo $LOCAL_RANK $CROSS_SIZE")
    assert sorted(result.stdout.splitlines()) == ["[rank=0] 0 1", "[rank=1] 1 1"]
    assert result.stderr.startswith(f"WARNING: {name}") and "torch.distributed" in result.stderr


def test_deepspeed_trial_is_refused_by_name(project):
    entrypoint = "python3 -m determined.launch.deepspeed --trial model_def:Trial"
    refused = project.run(entrypoint=entrypoint, check=False)
    assert refused.returncode and "DeepSpeedTrial is not supported" in refused.stderr
    project.write("model_def.py", "from determined.pytorch.deepspeed import DeepSpeedTrial")
    project.run(entrypoint="model_def:Trial", max_restarts=3, check=False)
    trial = client.get_trial(1)
    assert "DeepSpeedTrial is not supported" in trial.error and trial.restarts == 0


def test_the_tensorflow_launcher_runs_its_command():
    result = launch("tensorflow", "--port", "5", "--", "sh", "-c", "echo [$TF_CONFIG]; exit 4")
    assert (result.returncode, result.stdout) == (4, "[]\n")


@pytest.mark.parametrize(
    "start", [["3", "--"], ["3"], ["NOT_SET,OWN_RANK", "--"], ["--no-redirect-stdio", "3", "--"]]
)
def test_wrap_rank_tags_both_streams_and_keeps_the_status(start):
    result = launch("wrap_rank", *start, "sh", "-c", "echo out; echo err >&2; exit 5", OWN_RANK="3")
    assert (result.returncode, result.stdout, result.stderr) == (
        5,
        "[rank=3] out\n",
        "[rank=3] err\n",
    )


def test_a_line_is_tagged_once_and_a_progress_bar_shows_its_last_drawing():
    inner = command("wrap_rank", "RANK", "--", "printf", r"10%%\r100%%\n")
    assert launch("torch_distributed", *inner).stdout == "[rank=0] 100%\n"


def test_one_failure_ends_the_other_ranks(tmp_path):
    program = f"""
        if [ $RANK = 0 ]; then touch {tmp_path}/pid.$$ {tmp_path}/ready; exec sleep 1000; fi
        until [ -e {tmp_path}/ready ]; do sleep 0.01; done; exit 7
    """
    result = launch("torch_distributed", *TWO_RANKS, "sh", "-c", program)
    assert (result.returncode, result.stderr) == (7, "Rank 1 exited with status 7.\n")
    assert [is_gone(pid) for pid in recorded_pids(tmp_path)] == [True]


def test_a_rank_that_only_lost_its_peer_is_not_blamed_for_exiting_first(tmp_path):
    program = f"""
        if [ $RANK = 0 ]; then
            echo RuntimeError: Connection closed by peer >&2; touch {tmp_path}/lost; exit 1
        fi
        until [ -e {tmp_path}/lost ]; do sleep 0.01; done; sleep 1; exit 7
    """
    result = launch("torch_distributed", *TWO_RANKS, "sh", "-c", program)
    assert result.returncode == 7 and result.stderr.endswith("Rank 1 exited with status 7.\n")


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)], ids=["term", "int"]
)
def test_ranks_get_to_handle_a_signal(project, tmp_path, number, send):
    program = project.write(
        "rank.py",
        f"""
        import os, pathlib, signal, sys, time

        def leave(*_):
            time.sleep(0.2)
            sys.exit("cleaned up")

        signal.signal({int(number)}, leave)
        pathlib.Path({str(tmp_path)!r}, f"pid.{{os.getpid()}}").touch()
        time.sleep(100)
        """,
    )
    words = command("torch_distributed", *TWO_RANKS, sys.executable, program)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        wait_until(lambda: len(recorded_pids(tmp_path)) == 2)
        send(run.pid, number)
        errors = run.communicate()[1]
    assert run.returncode and errors.count("cleaned up") == 2 and "Traceback" not in errors


def test_a_trial_class_under_a_launcher(project):
    entrypoint = f"python3 -m determined.launch.horovod --autohorovod --trial {NO_OP}"
    result = project.run(entrypoint=entrypoint, resources=TWO_SLOTS)
    assert "Horovod is not used" in result.stderr
    assert client.get_trial(1).top_checkpoint().metadata["steps_completed"] == 100


def test_a_rank_that_is_killed_is_the_cause(project):
    project.write(
        "train.py",
        """
        import os
        import determined as det

        ranks = det.core.DistributedContext.from_torch_distributed()
        with det.core.init(distributed=ranks):
            if ranks.rank == 1:
                os.kill(os.getpid(), 9)
            ranks.gather(None)
        """,
    )
    project.run(entrypoint=f"{LAUNCHER} python3 train.py", resources=TWO_SLOTS, check=False)
    assert client.get_trial(1).error.startswith("Rank 1 was killed by SIGKILL")


def test_a_gloo_script_reduces_and_shows_the_first_real_error(project):
    project.write(
        "train.py",
        """
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print("sum", total.item(), "on", dist.get_rank())
        if dist.get_rank() == 1:
            raise ValueError("bad batch")
        dist.all_reduce(total)
        """,
    )
    project.run(entrypoint=f"{LAUNCHER} python3 train.py", resources=TWO_SLOTS, check=False)
    trial = client.get_trial(1)
    assert trial.error.startswith("Rank 1 ") and "ValueError: bad batch" in trial.error
    for rank in (0, 1):
        (line,) = trial.logs(rank_ids=[rank], search_text="sum 3")
        assert line.endswith(f"|| sum 3 on {rank}\n")


def test_a_trainer_script_trains_on_two_ranks(project):
    project.write(
        "train.py",
        """
        import torch
        from determined import pytorch

        class Line(pytorch.PyTorchTrial):
            def __init__(self, context):
                self.context = context
                self.model = context.wrap_model(torch.nn.Linear(1, 1))
                optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
                self.optimizer = context.wrap_optimizer(optimizer)

            def build_training_data_loader(self):
                return pytorch.DataLoader(torch.linspace(-1, 1, 16)[:, None], batch_size=4)

            build_validation_data_loader = build_training_data_loader

            def evaluate_batch(self, batch, batch_idx):
                return {"validation_error": (self.model(batch) - 3 * batch).square().mean()}

            def train_batch(self, batch, epoch_idx, batch_idx):
                loss = self.evaluate_batch(batch, batch_idx)["validation_error"]
                self.context.backward(loss)
                self.context.step_optimizer(self.optimizer)
                return {"loss": loss}

        with pytorch.init() as context:
            trial = Line(context)
            pytorch.Trainer(trial, context).fit(max_length=pytorch.Batch(100))
            slopes = context.distributed.allgather(trial.model.weight.item())
            context.run.set_metadata({"slopes": slopes})
        """,
    )
    project.run(entrypoint=f"{LAUNCHER} python3 train.py", resources=TWO_SLOTS)
    chief, worker = client.get_trial(1).metadata["slopes"]
    assert chief == worker == pytest.approx(3, abs=0.05)


def test_torchrun_leaves_no_process_when_the_supervisor_is_killed(project, tmp_path):
    project.write("rank.sh", f"touch {tmp_path}/pid.$$ {tmp_path}/pid.$PPID; exec sleep 200")
    meeting = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    entrypoint = f"torchrun {meeting} --nproc-per-node=2 --no-python sh rank.sh"
    run = project.start(entrypoint=entrypoint, resources=TWO_SLOTS)
    wait_until(lambda: len(recorded_pids(tmp_path)) == 3 or run.poll() is not None)
    assert run.poll() is None, run.stdout.read()
    run.kill()
    wait_until(lambda: all(map(is_gone, recorded_pids(tmp_path))), seconds=60)
