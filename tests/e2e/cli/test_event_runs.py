"""Which of TensorBoard's event files an import puts into which trial and series."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from undeterred import client
from undeterred.service import event_runs


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, began, pid, steps, value=1.0, tag="loss", purge=None, hparams=None):
    """Append a point a second to the file that a process opened at a time."""
    events = [Event(wall_time=began, file_version="brain.Event:2")]
    if purge is not None:
        events.append(Event(wall_time=began, step=purge, session_log=SessionLog(status="START")))
    if hparams:
        events.append(Event(wall_time=began, summary=hparams_pb(hparams)))
    for second, step in enumerate(steps):
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        events.append(Event(wall_time=began + second, step=step, summary=summary))
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, f"events.out.tfevents.{began}.node.example.{pid}.0").open("ab") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())


def imported():
    """Each run's series, as pairs of a step and a value, and its hyperparameters."""
    found = {}
    for run in client.import_tensorboard("logs"):
        trial = client.get_trial(run.trial_id)
        found[run.name] = dict(trial.hparams)
        for group, name in trial.series_names():
            series = trial.series(name, group)
            key = name if group == "training" else f"{group}:{name}"
            found[run.name][key] = [*zip(series.step.tolist(), series.value.tolist(), strict=True)]
    assert not any(run.new_events for run in client.import_tensorboard("logs"))
    return found


def test_a_writers_side_folders_join_it_and_real_runs_beneath_it_do_not():
    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter
    with writer("logs") as top:
        top.add_scalar("loss", 9, 1)
        with writer("logs/one") as one:
            one.add_scalar("loss", 4, 1)
            one.add_scalars("acc/top", {"train": 1, "val/x": 2}, 1)
            one.add_hparams({"lr": 0.5}, {"loss": 3, "final": 2})
            one.add_hparams({"layers": 2}, {}, run_name="named")
        with writer("logs/sweep") as sweep:
            for lr in (1, 2):
                sweep.add_hparams({"lr": lr}, {"final": lr}, run_name=f"lr{lr}")
        with writer("logs/test") as test:
            test.add_scalar("loss", 5, 1)
    assert imported() == {
        ".": {"loss": [(1, 9)]},
        "one": {
            "lr": 0.5,
            "layers": 2,
            "loss": [(1, 4)],
            "hparams/loss": [(0, 3)],
            "final": [(0, 2)],
            "acc/top/train": [(1, 1)],
            "acc/top/val/x": [(1, 2)],
        },
        "sweep/lr1": {"lr": 1, "final": [(0, 1)]},
        "sweep/lr2": {"lr": 2, "final": [(0, 2)]},
        "test": {"loss": [(1, 5)]},
    }


def test_ranks_and_other_runs_in_one_folder_stay_apart_and_restarts_join():
    write("logs/ranks", 100, 1, [0, 1], 1)
    write("logs/ranks", 100, 2, [0, 1], 2)
    write("logs/ranks", 100, 3, [5], 3, tag="bleu")
    for began, value in ((100, 1), (200, 2)):
        write("logs/twice/train", began, value, [0, 1], value)
        write("logs/twice/val", began + 1, value, [1], value)
    write("logs/resumed", 100, 1, [0, 1], 1)
    write("logs/resumed", 200, 2, [2], 2)
    write("logs/purged", 100, 1, [0, 1, 2], 1, hparams={"lr": 1})
    write("logs/purged", 200, 2, [1], 2, purge=1)
    write("logs/slower", 100, 1, [1, 2, 3], 1)
    write("logs/slower", 200, 2, [2, 4], 2)
    write("logs/trainer", 100, 1, [2], 1, tag="epoch")
    write("logs/trainer", 100, 1, [2], 1)
    write("logs/trainer", 200, 1, [2], 1, tag="epoch")
    write("logs/trainer", 200, 1, [2], 2, tag="eval")
    theirs = [(e.step, e.value) for e in EventAccumulator("logs/purged").Reload().Scalars("loss")]
    assert imported() == {
        "purged": {"lr": 1, "loss": theirs},
        "ranks": {"loss": [(0, 1), (1, 1)]},
        "ranks (2)": {"loss": [(0, 2), (1, 2)], "bleu": [(5, 3)]},
        "resumed": {"loss": [(0, 1), (1, 1), (2, 2)]},
        "slower": {"loss": [(1, 1), (2, 1), (3, 1)]},
        "slower (2)": {"loss": [(2, 2), (4, 2)]},
        "trainer": {"epoch": [(2, 1), (2, 1)], "loss": [(2, 1)], "eval": [(2, 2)]},
        "twice": {"loss": [(0, 1), (1, 1)], "val:loss": [(1, 1)]},
        "twice (2)": {"loss": [(0, 2), (1, 2)], "val:loss": [(1, 2)]},
    }

    write("logs/ranks", 100, 2, [2], 2)
    write("logs/ranks", 50, 4, [0], 4)
    later = imported()
    assert later["ranks (2)"]["loss"] == [(0, 2), (1, 2), (2, 2)]
    assert (later["ranks"], later["ranks (3)"]) == ({"loss": [(0, 1), (1, 1)]}, {"loss": [(0, 4)]})


def test_files_stay_in_the_trials_that_an_import_by_folders_gave_them(monkeypatch):
    write("logs/a", 100, 1, [0], 1)
    write("logs/a", 200, 2, [0], 2)
    write("logs/a/loss_val", 200, 2, [0], 3)

    def by_folder(root, _):
        folders = {name: sorted((root / name).glob("events*")) for name in ("a", "a/loss_val")}
        return {name: [*map(event_runs.EventFile, files)] for name, files in folders.items()}

    with monkeypatch.context() as patch:
        patch.setattr(event_runs, "find_runs", by_folder)
        before = imported()
    assert imported() == before
    write("logs/a/loss_val", 200, 2, [1], 4)
    assert imported() == before | {"a/loss_val": {"loss": [(0, 3), (1, 4)]}}


def test_lightnings_file_gives_hyperparameters_and_what_is_left_out_is_named(caplog):
    write("logs/version_0", 100, 1, [0])
    Path("logs/version_0/hparams.yaml").write_text("sizes: !!python/tuple\n- 1\n- 2\nseed: null\n")
    write("logs/version_1", 100, 1, [0], hparams={"lr": 1})
    Path("logs/version_1/hparams.yaml").write_text("act: !!python/name:torch.relu ''\n")
    sound = Summary(value=[Summary.Value(tag="voice", audio=Summary.Audio(sample_rate=1))])
    with next(Path("logs/version_1").glob("events*")).open("ab") as file:
        RecordWriter(file).write(Event(summary=sound).SerializeToString())
    assert imported() == {
        "version_0": {"sizes": [1, 2], "seed": None, "loss": [(0, 1)]},
        "version_1": {"lr": 1, "loss": [(0, 1)]},
    }
    assert "version_1/hparams.yaml is not imported" in caplog.text and ": voice." in caplog.text


def test_lightnings_fit_and_test_are_one_run_despite_its_placeholder():
    for began, tag, steps in ((100, "loss", [0, 1]), (200, "test", [2])):
        write("logs", began, 1, [0], value=-1, tag="hp_metric", hparams={"lr": 0.5})
        write("logs", began, 1, steps, tag=tag)
    (run,) = imported().values()
    assert (run["loss"], run["test"]) == ([(0, 1), (1, 1)], [(2, 1)])


def test_a_validation_folder_goes_with_the_training_that_was_under_way():
    for began, value, steps in ((100, 1, [0, 1]), (200, 2, [2, 3]), (300, 3, [0, 1])):
        write("logs/train", began, began, steps, value)
        write("logs/validation", began + 1, began, [1], value)  # Its count starts anew each time.
    assert {name: run["validation:loss"] for name, run in imported().items()} == {
        ".": [(1, 1), (1, 2)],
        ". (2)": [(1, 3)],
    }
