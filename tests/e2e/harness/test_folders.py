import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import support
from typer.testing import CliRunner

import undeterred
from undeterred import Range, Schedule, client
from undeterred.cli.trials import app
from undeterred.errors import StorageError
from undeterred.harness import Batch


def records_in(artifact_dir, name="metadata.json"):
    return [json.loads(p.read_text()) for p in sorted(artifact_dir.glob(f"executors/0*/{name}"))]


def span(start, end, step=1):
    return {"start": start, "end": end, "step": step, "include_last": False}


class Noting(undeterred.Callback):
    """Chooses the folders itself, and describes each loop beside the harness's own record."""

    def pre_setup(self, trainer):
        trainer.artifact_dir = undeterred.setup_artifact_dir(trainer.model_dir, mode="")
        trainer.summary_dir = trainer.model_dir / trainer.artifact_dir.stem
        (trainer.summary_dir / "summary.txt").write_text("kept")

    def on_train_start(self, trainer, model, train_dataloader, loop, loop_idx):
        due = loop.checkpoint_steps and dataclasses.asdict(loop.checkpoint_steps)
        self.note(trainer, stage="train", num_steps=loop.train_steps, checkpoint_steps=due)

    def on_validate_start(self, trainer, model, val_dataloader, loop):
        self.note(trainer, stage="validate", num_steps=loop.eval_steps)

    def note(self, trainer, **record):
        (trainer.executor.artifact_dir / "own.json").write_text(json.dumps(record))


def test_each_segment_and_validation_is_recorded_and_comes_back(fit, tmp_path):
    schedule = Batch(Schedule([Range(1, 4), Range(4, 10, 4)]))
    plan = {"max_length": Batch(23), "validation_period": Batch(10), "checkpoint_period": schedule}
    trial = client.get_trial(fit(callbacks=[Noting()], **plan))
    copy = tmp_path / "copy"
    for _ in range(2):
        assert trial.download_model_dir(copy) == trial.list_model_dir()

    latest = copy / "logs" / "latest"
    name = str(latest.readlink())
    assert sorted(path.name for path in latest.parent.iterdir()) == [name, "latest"]
    assert (copy / name / "summary.txt").read_text() == "kept"
    assert (latest / "executors" / "latest").readlink() == Path("000006")
    assert records_in(latest) == records_in(latest, "own.json")
    assert records_in(latest)[1::2] == [{"stage": "validate", "num_steps": None}] * 3
    assert [(r["num_steps"], r["checkpoint_steps"]) for r in records_in(latest)[::2]] == [
        (10, {"intervals": [span(0, 3), span(3, 8, 4)]}),
        (10, None),
        (3, {"intervals": [span(2, 3)]}),
    ]

    arguments = ["model-dir", "1", "-o", str(tmp_path / "few"), "--glob", "*/*.txt", "--json"]
    listed = json.loads(CliRunner().invoke(app, arguments).output)
    assert listed == [{"path": f"{name}/summary.txt", "size": 4}]
    assert [path.name for path in (tmp_path / "few").iterdir()] == [name]
    with pytest.raises(StorageError, match="is in trial 1's model_dir"):
        trial.download_model_dir(trial._home.trial(1) / "model_dir" / "copy")


def test_executors_follow_a_chosen_folder_and_overwrite_nothing_in_it(fit, tmp_path):
    class Choosing(undeterred.Callback):
        def setup(self, trainer):
            trainer.artifact_dir = tmp_path / "chosen"

    for length in (1, 2):
        fit(callbacks=[Choosing()], max_length=Batch(length), validation_batches=7)
    assert [record["num_steps"] for record in records_in(tmp_path / "chosen")] == [1, 7, 2, 7]


def test_folders_made_at_the_same_moment_differ(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        made = set(pool.map(undeterred.setup_artifact_dir, [tmp_path] * 20, ["eval"] * 20))
    latest = tmp_path / "logs" / "eval" / "latest"
    assert len(made) == 20
    assert set(latest.parent.iterdir()) == made | {latest}
    assert latest.parent / latest.readlink() in made
    with pytest.raises(ValueError, match="mode must be empty or a folder's name"):
        undeterred.setup_artifact_dir(tmp_path, "../out")


def test_ranks_share_one_folder_in_each_attempt(tmp_path):
    project = support.Project(tmp_path / "code")
    project.write(
        "signing.py",
        """
        import undeterred

        class Signing(undeterred.Callback):
            def pre_setup(self, trainer):
                trainer.artifact_dir = undeterred.setup_artifact_dir(trainer.model_dir, mode="")

            def on_train_start(self, trainer, *_):
                (trainer.executor.artifact_dir / f"rank{trainer.context.distributed.rank}").touch()
        """,
    )
    project.run(
        callbacks=["signing:Signing"],
        resources={"slots_per_trial": 2},
        hyperparameters={"fail_at_step": 2},
        min_checkpoint_period={"batches": 60},
        max_restarts=1,
    )
    client.get_trial(1).download_model_dir(tmp_path / "copy")
    first, second, latest = sorted((tmp_path / "copy" / "logs").iterdir())
    assert latest.resolve() == second.resolve()
    assert [record["num_steps"] for record in records_in(first)] == [100]
    assert [record["num_steps"] for record in records_in(second)] == [40, None]
    for attempt in (first, second):
        signed = sorted(path.name for path in (attempt / "executors" / "000001").iterdir())
        assert signed == ["metadata.json", "rank0", "rank1"]
