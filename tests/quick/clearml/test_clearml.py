"""ClearML's calls, checked through the client."""

import argparse
import copy
import dataclasses
import io
import logging
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from matplotlib.figure import Figure
from PIL import Image

from undeterred import client
from undeterred.clearml import Logger, Task, TaskTypes
from undeterred.errors import NotFoundException, UndeterredError

OFF = {"auto_connect_frameworks": {"detect_repository": False}, "auto_resource_monitoring": False}


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setattr("undeterred.tracking.tasks.messages._already_said", set())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    if task := Task.current_task():
        task.close()


def start(**options):
    return Task.init("vision", "baseline", **(OFF | options))


def test_a_process_has_one_task_and_nothing_is_erased(caplog):
    assert Task.current_task() is Logger.current_logger() is None
    before = random.getstate()
    first = start(task_type=TaskTypes.testing, tags=["a"])
    assert random.getstate() == before
    assert Task.init() is Task.init(tags="b c") is Task.get_task("1") is first
    assert not caplog.records
    assert Task.init(task_name="other") is first
    assert "task_name has no effect: task 1 is open already" in caplog.text
    Logger.current_logger().report_scalar("loss", "train", 1.0, 100)
    assert (first.id, first.name, first.get_status()) == ("1", "baseline", "in_progress")
    first.close()
    assert Task.current_task() is None
    assert (first.get_status(), first.get_tags()) == ("completed", ["a", "b", "c"])

    last = 100
    for options in [
        {"continue_last_task": True},
        {"continue_last_task": "1"},
        {"continue_last_task": 0},
        {"continue_last_task": 50},
        {"reuse_last_task_id": "1"},
    ]:
        task = start(**options)
        assert (task.id, task.get_last_iteration()) == ("1", last)
        task.get_logger().report_scalar("loss", "train", 1.0, last := last + 5)
        task.close()
    assert caplog.text.count("offset has no effect") == 1
    assert start(reuse_last_task_id=True).id == "2"
    assert client.get_trial(1).series("loss/train").step.tolist() == list(range(100, 130, 5))


def test_get_task_reads_and_starts_nothing():
    for name, end in [("a", Task.mark_completed), ("a", Task.mark_stopped), ("ab", Task.close)]:
        task = Task.init("vision", name, tags=[end.__name__], **OFF)
        for step, value in [(3, 2.0), (7, math.nan), (0, 4.0)]:
            task.get_logger().report_scalar("loss", "loss", value, step)
        task.get_logger().report_single_value("size", 12)
        end(task)
    Task.init("text", "a", **OFF).mark_failed(status_reason="diverged", status_message="at 3")

    statuses = [Task.get_task(task_id=str(number)).status for number in (1, 2, 3, 4)]
    assert statuses == ["completed", "stopped", "completed", "failed"]
    assert client.get_trial(4).error == "diverged: at 3"
    assert Task.get_task(project_name="vision", task_name="a").id == "2"
    assert Task.get_task(project_name="vision", task_name="b") is None
    found = Task.get_task(tags=["mark_completed"])
    assert (found.id, found.get_project_name(), found.get_last_iteration()) == ("1", "vision", 7)
    assert found.get_last_scalar_metrics() == {"loss": {"loss": {"last": 4, "min": 2, "max": 4}}}
    assert found.get_reported_single_values() == {"size": 12}
    with pytest.raises(UndeterredError, match=r"only reads.*continue_last_task='1'"):
        found.get_logger().report_scalar("loss", "loss", 1, 1)
    with pytest.raises(NotFoundException):
        Task.get_task("5")
    with pytest.raises(ValueError, match="its trial's number"):
        Task.get_task("0f3a9c")
    assert Task.current_task() is None
    assert len(client.list_experiments()) == 4


def test_connect_records_every_kind_and_later_writes():
    @dataclasses.dataclass
    class Data:
        size: int = 8

    class Base:
        depth = 2

    class Net(Base):
        _hidden = 0

        def __init__(self):
            self.width = 3

        @property
        def costly(self):
            raise AssertionError

    task = start(auto_connect_arg_parser=False)
    settings = task.connect({"lr": 0.1, "optimizer": {"betas": [0.9, 0.99]}})
    settings["lr"] = 0.2
    settings["optimizer"].setdefault("name", "adam")
    settings |= {"seed": None}
    assert type(copy.deepcopy(settings)) is type(pickle.loads(pickle.dumps(settings))) is dict
    for name, value in {"Data": Data(), "Class": Net, "Net": Net()}.items():
        assert task.connect(value, name) is value
    task.connect(argparse.Namespace(epochs=5))
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=1)
    task.connect(parser).parse_args(["--batch=32"])
    task.set_parameters({"Data/folds": 4, "General/epochs": 6}, note="x")

    assert client.get_trial(1).hparams == {
        "lr": 0.2,
        "seed": None,
        "epochs": 6,
        "note": "x",
        "optimizer": {"betas": [0.9, 0.99], "name": "adam"},
        "Data": {"size": 8, "folds": 4},
        "Class": {"depth": 2},
        "Net": {"depth": 2, "width": 3},
        "args": {"batch": 32},
    }
    listed = task.get_parameters()
    assert [listed[name] for name in ("General/lr", "General/seed", "Args/batch")] == [
        "0.2",
        "",
        "32",
    ]
    assert task.get_parameters(cast=True)["Data/folds"] == 4
    assert task.get_parameter("General/optimizer/betas") == "[0.9, 0.99]"
    assert task.get_parameter("Args/missing", default=1) == 1
    with pytest.raises(TypeError, match="not as int"):
        task.connect(3)


def test_artifacts_and_configurations_come_back(tmp_path):
    task = start(output_uri=True)
    file = tmp_path / "model.yaml"
    file.write_text("a: 1")
    assert task.connect_configuration(str(file), "model") == str(file)
    task.connect_configuration({"a": 1}, description="settings")["b"] = 2
    assert task.upload_artifact("array", artifact_object=np.eye(2), metadata={"v": 1})
    task.connect_label_enumeration({"cat": 0})
    task.set_comment("first try")
    task.set_user_properties({"a": 1}, b=2)
    task.set_progress(25)
    assert client.get_trial(1).metadata == {"comment": "first try", "a": 1, "b": 2}
    assert client.get_trial(1)._row.progress == 0.25
    task.upload_artifact("file", file, delete_after_upload=True)
    task.get_logger().report_media(
        "page", "one", 3, stream=io.StringIO("<p>"), file_extension="html"
    )
    task.get_logger().report_image("photo", "far", url="s3://bucket/cat.png")
    task.close()

    stored = Task.get_task("1").artifacts
    assert not file.exists()
    assert stored["configuration/General"].get() == {"a": 1, "b": 2}
    assert stored["configuration/labels"].get() == {"cat": 0}
    assert stored["configuration/model"].get().read_text() == "a: 1"
    assert Path(stored["file"].get_local_copy()).read_text() == "a: 1"
    assert np.array_equal(np.load(stored["array"].get_local_copy()), np.eye(2))
    assert stored["array"].metadata == {"v": 1}
    page = stored["page/one/3"].get()
    assert (page.suffix, page.read_text()) == (".html", "<p>")
    assert stored["photo/far/0"].get() == "s3://bucket/cat.png"


@pytest.mark.parametrize("console", [True, False])
def test_text_is_recorded_once(console, capsys):
    task = start(auto_connect_streams=console)
    task.get_logger().report_text("100% done")
    task.get_logger().report_text("quiet", logging.WARNING, print_console=False)
    task.close()
    lines = [line.partition("|| ")[2] for line in client.get_trial(1).iter_logs()]
    assert lines == ["100% done\n", "WARNING: quiet\n"]
    assert capsys.readouterr().out == "100% done\n"


def test_images_tables_and_matrices(tmp_path):
    report = start().get_logger()
    pixels = np.arange(3 * 4 * 3, dtype=np.uint8).reshape(3, 4, 3)
    Image.fromarray(pixels).save(file := tmp_path / "a.png")
    report.report_image("image", "array", iteration=2, image=pixels)
    report.report_image("image", "file", 2, local_path=str(file), delete_after_upload=True)
    (table := tmp_path / "a.csv").write_text('a,b\n1,"x,y"\n')
    report.report_table("table", "csv", csv=table)
    report.report_table("table", "rows", table_plot=[["a", "b"], ["1", "x,y"]])
    report.report_table("table", "frame", table_plot=pd.DataFrame({"a": ["1"], "b": ["x,y"]}))
    report.report_vector("bars", "plain", [3, 1], 4, xlabels=["cat", "dog"])
    report.report_confusion_matrix(
        "confusion", "plain", np.eye(2), 4, None, None, *[["a", "b"]] * 2
    )
    report.report_matplotlib_figure("drawn", "empty", Figure((1, 2), dpi=10))
    with pytest.raises(ValueError, match="exactly one of local_path, image"):
        report.report_image("image", "both", image=pixels, local_path=file)

    trial = client.get_trial(1)
    assert not file.exists()
    for series in ("array", "file"):
        assert np.array_equal(trial.image("image", series, step=2), pixels)
    for series in ("csv", "rows", "frame"):
        assert trial.table("table", series) == {"columns": ["a", "b"], "rows": [["1", "x,y"]]}
    bars = trial.histogram("bars", "plain", step=4)
    assert (bars["counts"], bars["labels"]) == ([3, 1], ["cat", "dog"])
    confusion = trial.confusion_matrix("confusion", "plain", step=4)
    assert confusion == {"matrix": [[1, 0], [0, 1]], "labels": ["a", "b"]}
    assert trial.figure("drawn", "empty").size == (10, 20)


def test_plotly_accepts_every_plot():
    report = start().get_logger()
    grid, cloud = np.array([[1, 2], [3, 4]]), np.arange(6).reshape(2, 3)
    log_scale = {"xaxis": {"type": "log"}}
    report.report_histogram("bars", "s", grid, labels=["a", "b"], xaxis="x", mode="stack")
    report.report_scatter2d(
        "2d", "s", zip([1, 3], [2, 4], strict=True), 1, "x", extra_layout=log_scale
    )
    lines = [Logger.SeriesInfo("s", grid), {"name": "t", "data": grid, "labels": ["p", "q"]}]
    report.report_line_plot("lines", lines, "x", "y", reverse_xaxis=True, comment="note")
    report.report_scatter3d("3d", "s", cloud, zaxis="z", fill=True)
    report.report_scatter3d("clouds", "s", [cloud, cloud[:1]], labels=[["a", "b"], ["c"]])
    report.report_confusion_matrix("heat", "s", grid, xlabels=["a", "b"], yaxis_reversed=True)
    report.report_surface("surface", "s", grid, camera=(1, 2, 3))
    report.report_plotly("own", "s", go.Figure(go.Bar(y=[5])))
    with pytest.raises(ValueError, match="needs 2 coordinates, not 3"):
        report.report_scatter2d("2d", "s", cloud)

    made = {item.title: go.Figure(item.load()) for item in client.get_trial(1).list_media()}
    assert [(bar.name, bar.y) for bar in made["bars"].data] == [("a", (1, 2)), ("b", (3, 4))]
    assert made["bars"].layout.barmode == "stack"
    assert (made["2d"].data[0].x, made["2d"].data[0].y) == ((1, 3), (2, 4))
    assert made["2d"].layout.xaxis.to_plotly_json() == {"title": {"text": "x"}, "type": "log"}
    assert [line.text for line in made["lines"].data] == [None, ("p", "q")]
    assert made["lines"].layout.xaxis.autorange == made["heat"].layout.yaxis.autorange == "reversed"
    assert (made["3d"].data[0].z, made["3d"].layout.scene.zaxis.title.text) == ((2, 5), "z")
    assert [trace.text for trace in made["clouds"].data] == [("a", "b"), ("c",)]
    assert made["heat"].data[0].z == made["surface"].data[0].z == ([1, 2], [3, 4])
    assert made["surface"].layout.scene.camera.eye.z == 3
    assert made["own"].data[0].y == (5,)


def test_what_is_not_carried_out_is_named(caplog):
    Task.set_credentials(secret="hunter2")
    task = start(
        auto_connect_frameworks={"hydra": True, "joblib": False, "detect_repository": False},
        auto_connect_streams={"stdout": True},
        deferred_init=True,
    )
    task.upload_artifact("a", {}, auto_pickle=True)
    assert {record.getMessage().partition(" has no effect")[0] for record in caplog.records} == {
        "Task.set_credentials",
        "auto_connect_frameworks['hydra']",
        "auto_connect_streams' choice of streams",
        "deferred_init",
        "auto_pickle",
    }
    assert "hunter2" not in caplog.text
    with pytest.raises(UndeterredError, match=r"Task\.execute_remotely needs a ClearML server"):
        task.execute_remotely(queue_name="default")
    with pytest.raises(UndeterredError, match=r"Task\.clone needs"):
        Task.clone(task)
    with pytest.raises(UndeterredError, match="serialization_function"):
        task.upload_artifact("a", {}, serialization_function=pickle.dumps)
    with pytest.raises(TypeError, match="Nothing is pickled"):
        task.upload_artifact("a", object())
