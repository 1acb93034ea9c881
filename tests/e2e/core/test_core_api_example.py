import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import undeterred

from undeterred import client

EXAMPLE = Path(__file__).parents[3] / "examples" / "core_api"
pytest.importorskip("sklearn")


def test_it_runs_as_a_plain_script():
    subprocess.run([sys.executable, EXAMPLE / "train.py"], check=True, timeout=170)
    trial = client.get_trial(1)
    assert trial.state.name == "COMPLETED" and trial.series("accuracy").value[-1] > 0.93
    assert [len(ids) for _, ids in sorted(trial.splits().items())] == [1437, 360]


def test_a_paused_run_resumes_to_the_same_curve(project):
    def pause_after_an_epoch(*arguments):
        run = project.start_command(*arguments)
        next(line for line in run.stdout if "Epoch " in line)
        run.send_signal(signal.SIGINT)
        run.communicate()

    command = ("run", EXAMPLE / "const.yaml", "--config", "reproducibility.experiment_seed=1")
    pause_after_an_epoch(*command, "--config", "hyperparameters.epochs=100000")
    pause_after_an_epoch("resume", 1)
    resumed = client.get_trial(1)
    assert {report.trial_run_id for report in resumed.iter_metrics("training")} == {1, 2}
    losses = resumed.series("loss").value.tolist()
    undeterred(*command, "--config", f"hyperparameters.epochs={len(losses)}")
    assert client.get_trial(2).series("loss").value.tolist() == losses
