import datetime
import enum
import math
import uuid

import numpy as np
import pytest
from support import wait_until

from undeterred import client, core


def reports(group):
    return [(r.steps_completed, r.metrics) for r in client.get_trial(1).iter_metrics(group)]


def test_reports_for_one_step_and_group_merge(context):
    context.train.report_training_metrics(1, {"a": 1.0})
    assert reports("training") == [(1, {"a": 1.0})]
    context.train.report_metrics("training", 1, {"a": 1.0, "b": 2.0})
    context.train.report_metrics("test", 1, {"a": 3.0})
    assert reports("training") == [(1, {"a": 1.0, "b": 2.0})]
    assert reports("test") == [(1, {"a": 3.0})]
    assert client.get_trial(1).series("a", "training").value.tolist() == [1.0]


def test_a_changed_value_is_refused_with_its_whole_report(context):
    context.train.report_validation_metrics(4, {"loss": 0.5})
    with pytest.raises(ValueError, match=r"'loss' was reported as 0\.5 at step 4"):
        context.train.report_validation_metrics(4, {"other": 1, "loss": 0.25})
    assert reports("validation") == [(4, {"loss": 0.5})]


def test_a_report_keeps_none(context):
    context.train.report_training_metrics(1, {"loss": None})
    context.train.report_validation_metrics(1, {"loss": None})
    assert reports("training") == reports("validation") == [(1, {"loss": None})]


def test_non_finite_numbers_come_back(context):
    for _ in range(2):
        context.train.report_validation_metrics(1, {"nan": math.nan, "low": -math.inf})
    ((_, metrics),) = reports("validation")
    assert math.isnan(metrics["nan"]) and metrics["low"] == -math.inf
    assert np.isnan(client.get_trial(1).series("nan").value).tolist() == [True]


@pytest.mark.parametrize("group", ["", "a.b", None])
def test_a_group_is_named_without_dots(context, group):
    with pytest.raises(ValueError, match="without a dot"):
        context.train.report_metrics(group, 1, {"a": 1})


def test_steps_are_whole_numbers(context):
    context.train.report_training_metrics(np.int32(2), {"a": 1})
    context.train.report_training_metrics(3.0, {"a": 1})
    with pytest.raises(TypeError, match="whole number"):
        context.train.report_training_metrics(3.5, {"a": 1})
    assert [step for step, _ in reports("training")] == [2, 3]


def test_arrays_and_tensors_become_numbers_and_lists(context):
    torch = pytest.importorskip("torch")
    metrics = {
        "array": np.eye(2),
        "scalar": np.float32(0.5),
        "attached": torch.tensor(2.0, requires_grad=True) * 2,
        "half": torch.ones(2, dtype=torch.bfloat16),
    }
    context.train.report_training_metrics(1, metrics, batch_metrics=[{"x": torch.tensor(3)}])
    (report,) = client.get_trial(1).iter_metrics("training")
    assert report.metrics == {
        "array": [[1, 0], [0, 1]],
        "scalar": 0.5,
        "attached": 4.0,
        "half": [1, 1],
    }
    assert report.batch_metrics == [{"x": 3}]


def test_a_metric_that_cannot_be_stored_is_left_out_with_one_warning(context, caplog):
    for step in (1, 2):
        context.train.report_training_metrics(step, {"model": object(), "loss": step})
    assert reports("training") == [(1, {"loss": 1}), (2, {"loss": 2})]
    assert caplog.text.count("'model' is left out") == 1


@pytest.mark.parametrize("progress", [-0.1, 1.1, math.nan])
def test_progress_is_a_fraction(context, progress):
    context.train.report_progress(1)
    with pytest.raises(ValueError, match="from 0 to 1"):
        context.train.report_progress(progress)


def test_train_replaces_metadata_and_run_adds_to_it(context):
    context.train.set_metadata({"old": 1})
    context.train.set_metadata({"data": {"rows": np.int64(3)}})
    context.run.set_metadata({"more": True})
    assert context.train.get_metadata() == {"data": {"rows": 3}, "more": True}


def test_metadata_takes_dates_ids_and_enums(context):
    kind = enum.Enum("Kind", ["SMALL"])
    text = enum.Enum("Text", {"A": "a"}, type=str)
    given = {"day": datetime.date(2025, 3, 1), "id": uuid.UUID(int=0), "k": kind.SMALL, "t": text.A}
    context.train.set_metadata(given)
    assert context.train.get_metadata() == {
        "day": "2025-03-01",
        "id": "00000000-0000-0000-0000-000000000000",
        "k": "SMALL",
        "t": "a",
    }


def test_run_counts_steps_for_each_group_and_keeps_explicit_ones(context):
    for step in (None, None, 10, None, 0):
        context.run.log({"a": np.float32(1)}, step=step)
    context.run.log({"b": 1}, group="test")
    trial = client.get_trial(context.run.id)
    assert sorted(trial.series("a").step) == [0, 0, 1, 10, 11]
    assert trial.series("b", "test").step.tolist() == [0]


@pytest.mark.parametrize("value", ["1.5", np.ones(2), [1]])
def test_run_logs_only_numbers(context, value):
    with pytest.raises(TypeError, match="'a' must be one number"):
        context.run.log({"a": value})


def test_run_records_splits_and_text(context):
    context.run.log_split("train", np.arange(3))
    context.run.log_split("test", (name for name in ("a.png", "b.png")))
    context.run.log_text("one\ntwo")
    for ids in ("abc", [0.5], np.eye(2, dtype=int)):
        with pytest.raises(TypeError, match="whole numbers or strings"):
            context.run.log_split("bad", ids)
    trial = client.get_trial(1)
    assert trial.splits() == {"train": [0, 1, 2], "test": ["a.png", "b.png"]}
    assert [line.split()[-1] for line in trial.logs()] == ["one", "two"]


def test_every_rank_may_log_but_only_the_chief_is_recorded(on_ranks):
    def train(ranks):
        with core.init(distributed=ranks) as context:
            context.run.log({"rank": ranks.rank})
            return context.run.id

    assert on_ranks(2, train) == [1, 1]
    assert client.get_trial(1).series("rank").value.tolist() == [0]


def test_any_rank_may_raise_an_alert(on_ranks):
    def train(ranks):
        with core.init(distributed=ranks) as context:
            if ranks.rank == 1:
                context.alert("Loss", "it diverged", level="warn")
            ranks.allgather(None)

    assert on_ranks(2, train) == [None, None]
    (line,) = client.get_trial(1).logs(min_level="WARNING")
    assert line.endswith("[rank=1] || WARNING: Alert: Loss: it diverged\n")


def test_an_alert_has_a_known_level(context):
    with pytest.raises(ValueError, match="level must be one of"):
        context.alert("Loss", level="loud")


def test_the_profiler_records_the_machine_until_it_is_turned_off(context):
    with pytest.raises(ValueError, match="sampling_interval"):
        context.profiler.on(sampling_interval=0)
    context.profiler.on(sampling_interval=0.1, samples_per_report=2)
    trial = client.get_trial(1)
    wait_until(trial.series_names)
    context.profiler.off()
    assert {"cpu/percent", "disk/used_percent"} <= {name for _, name in trial.series_names()}
    assert trial.series("memory/used_bytes", "system").value.min() > 0


def test_tensorboard_reads_the_reports_in_auto_mode(context):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    context.train.report_training_metrics(3, {"loss": 0.5, "note": "text"})
    context.train.report_validation_metrics(3, {"loss": 0.25})
    events = reading.EventAccumulator(str(context.train.get_tensorboard_path())).Reload()
    points = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    assert {tag: (point.step, point.value) for tag, (point,) in points.items()} == {
        "Determined/loss": (3, 0.5),
        "Determined/val_loss": (3, 0.25),
    }
    with pytest.raises(RuntimeError, match="MANUAL"):
        context.train.upload_tensorboard_files()


def test_manual_tensorboard_mode_keeps_only_what_is_uploaded(home):
    with core.init(tensorboard_mode=core.TensorboardMode.MANUAL) as context:
        context.train.report_training_metrics(1, {"loss": 1})
        folder = context.train.get_tensorboard_path()
        assert not list(folder.iterdir())
        (folder / "wanted").touch()
        (folder / "other").touch()
        context.train.upload_tensorboard_files(
            lambda path: path.name == "wanted", lambda path, rank: path.with_suffix(f".{rank}")
        )
    assert [path.name for path in home.glob("**/tensorboard/*")] == ["wanted.0"]
