"""`import determined` in real processes, as a launch provides it and as a plain script does."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from recording import record_scores

from undeterred.compat import SHIMS

DISTRIBUTION = Path(__file__).parents[3] / "compat" / "src"
both_ways = pytest.mark.parametrize("path", [SHIMS, DISTRIBUTION], ids=["launch", "script"])


@pytest.fixture
def python(tmp_path):
    def python(*arguments, path=SHIMS):
        done = subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, "PYTHONPATH": str(path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return python


@pytest.fixture
def script(python, tmp_path):
    def script(code, path=SHIMS):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        return python("script.py", path=path)

    return script


@both_ways
def test_a_bare_import_reaches_the_same_objects_without_torch(script, path):
    code = """
        import sys
        import determined as det
        from determined import *
        from determined_common import check
        import undeterred as ours

        assert det.__version__ == "0.38.1"
        assert not {"init", "callbacks", "lightning"} & globals().keys()
        assert det.InvalidHP is InvalidHP is det.errors.InvalidHP is ours.InvalidHP
        assert det.core.init is ours.core.init
        assert det.util.make_metrics is ours.util.make_metrics
        assert det.workload.Workload is ours.workload.Workload
        assert check.eq is det.common.check.eq is ours.check.eq
        assert det.experimental.Determined is ours.client.Determined
        assert det.common.experimental.Checkpoint is ours.client.Checkpoint
        for name in ours.client.__all__:
            assert getattr(det.experimental.client, name) is getattr(ours.client, name)
        assert "pytorch" in dir(det) and "Context" in dir(det.core)
        assert not hasattr(det, "nothing") and not hasattr(det.common.experimental, "__path__")
        assert "torch" not in sys.modules
    """
    script(code, path)


def test_pytorch(script):
    script("""
        import determined as det
        from determined.pytorch import *
        from determined.pytorch.samplers import RepeatSampler
        import undeterred.pytorch as ours

        assert PyTorchTrial is det.pytorch.PyTorchTrial is ours.PyTorchTrial
        assert RepeatSampler is samplers.RepeatSampler is ours.samplers.RepeatSampler
        try:
            from determined.pytorch import deepspeed
        except det.errors.InvalidExperimentException as error:
            assert "DeepSpeedTrial is not supported" in str(error)
        else:
            raise AssertionError
    """)


def test_attributes_that_appear_later_are_seen(script):
    script("""
        from determined.experimental import client, core_v2

        for trial_id in (1, 2):
            core_v2.init()
            core_v2.train.report_training_metrics(1, {"loss": trial_id})
            core_v2.close()
            assert client.get_trial(trial_id).series("loss").value.tolist() == [trial_id]
    """)


@both_ways
def test_spawned_workers_unpickle_determineds_names(script, path):
    code = """
        import multiprocessing
        import pickle

        def load(name):
            return pickle.loads(b"cdetermined.core\\n" + name + b"\\n.")

        if __name__ == "__main__":
            from undeterred import core

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(load, [b"PreemptMode"]) is core.PreemptMode
    """
    script(code, path)


@both_ways
def test_a_launcher_runs_as_a_module(python, path):
    arguments = ("-m", "determined.launch.wrap_rank", "3", "--", "echo", "hello")
    assert python(*arguments, path=path) == "[rank=3] hello\n"


def test_every_launcher_is_mirrored(script):
    script("""
        import importlib
        import determined as det

        for name in ("torch_distributed", "horovod", "deepspeed", "tensorflow", "wrap_rank"):
            ours = importlib.import_module(f"undeterred.launch.{name}")
            assert getattr(det.launch, name).main is ours.main
    """)


def test_a_retrieval_script(script):
    record_scores([0.5, 0.1, 0.3])
    printed = script("""
        from determined.experimental import client

        folder = client.get_trial(1).top_checkpoint().download()
        print(open(folder + "/weights").read())
    """)
    assert printed == "step 2\n"


def test_det_warns_about_the_server_that_it_does_not_use(monkeypatch):
    monkeypatch.setenv("DET_MASTER", "unused")
    det = Path(sys.executable).with_name("det")
    command = [det, "-m", "unused", "-u", "me", "e", "ls", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"
    warned = [line.split()[1] for line in done.stderr.splitlines()]
    assert warned == ["--master", "--user", "DET_MASTER"]


def test_private_modules_and_helpers(script):
    script("""
        import io, random, sys
        import determined as det
        from determined._info import ClusterInfo
        from determined.common import util
        from determined.core._context import Context

        assert Context is det.core.Context and ClusterInfo is det.ClusterInfo
        written = util.yaml_safe_load("{resources: {slots_per_trial: 2}, scheduling_unit: null}")
        config = det.ExperimentConfig(written)
        assert (config.slots_per_trial(), config.scheduling_unit()) == (2, 100)
        assert config == written and config.experiment_seed() == 0
        assert util.yaml_safe_dump({"a": [1]}, default_flow_style=False) == "a:\\n- 1\\n"
        util.yaml_safe_dump(written, stream := io.StringIO())
        assert util.safe_load_yaml_with_exceptions(stream.getvalue()) == written
        assert [util.sizeof_fmt(n) for n in (0, 1536)] == ["0.0B", "1.5KB"]
        assert list(util.chunks("abc", 2)) == ["ab", "c"]
        assert util.preserve_random_state(random.random)() == random.random()
        assert "torch" not in sys.modules
    """)


def test_a_torch_writer_fills_its_trials_folder_without_being_closed(project, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from undeterred import client

    code = f"""
        import pathlib
        import determined as det
        from determined.tensorboard.metric_writers.pytorch import TorchWriter

        with det.core.init() as context:
            pathlib.Path({str(tmp_path / "folder")!r}).symlink_to(
                context.train.get_tensorboard_path()
            )
            logger = TorchWriter()
            logger.add_scalar("mine", 1.0, 1)
            logger.reset()
            logger.writer.add_scalar("mine", 2.0, 2)
    """
    project.write("train.py", textwrap.dedent(code))
    config = project.config(entrypoint="python3 train.py", max_restarts=0)
    state = client.create_experiment(config, project.folder).wait(0.05)
    assert state is client.ExperimentState.COMPLETED
    events = EventAccumulator(str(tmp_path / "folder")).Reload()
    assert [event.value for event in events.Scalars("mine")] == [1.0, 2.0]
