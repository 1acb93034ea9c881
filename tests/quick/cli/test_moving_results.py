"""`export`, and `import` of archives and of TensorBoard's folders."""

import io
import json
import sys
import uuid
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from support import local_store
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

from undeterred import client
from undeterred.client import import_tensorboard

SAMPLE = Path(__file__).parents[2] / "released/version-1.undeterred"


def framed(*summaries, first_step=0):
    buffer = io.BytesIO()
    for step, summary in enumerate(summaries, start=first_step):
        event = Event(step=10 * step, wall_time=1.7e9 + step / 4, summary=summary)
        RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def append(folder, data):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, "events.out.tfevents.1.host").open("ab") as file:
        file.write(data)


def one(tag, **field):
    return Summary(value=[Summary.Value(tag=tag, **field)])


def points(series):
    return np.array([series.time, series.step, series.value]).T


def test_export_and_import_say_what_they_did(run):
    assert "no experiments" in run("export --all -o all", status=1)
    assert "1-2 -> 1-2" in run(f"import {SAMPLE}")
    assert "either" in run("export -o all", status=1)
    assert "either" in run("export 1 --all -o all", status=1)
    assert "3 exported" in run("export --all -o all")
    assert "already exists" in run("export 1 -o all", status=1)
    assert "0 imported, 3 already there" in run("import all")
    client.get_experiment(3).delete()
    assert json.loads(run("import all --json"))[2] == {
        "id": 4,
        "source_id": 3,
        "name": "plain",
        "trial_ids": {"4": 5},
        "is_new": True,
    }
    assert "no folder or file" in run("import missing", status=1)


def test_runs_become_trials_that_agree_with_tensorboard(run):
    picture = io.BytesIO()
    PIL.Image.new("RGB", (2, 2), "red").save(picture, "PNG")
    losses = [0.1, float("nan"), float("-inf"), 3.0]
    histogram = HistogramProto(min=0, max=2, bucket_limit=[1, 2], bucket=[3, 4])
    notes = [text_pb("note", "first"), text_pb("note", "second")]
    notes[1].value[0].ClearField("metadata")
    others = [
        one("samples/cat", image=Summary.Image(encoded_image_string=picture.getvalue())),
        one("weights", histo=histogram),
        hparams.hparams_pb({"lr": 0.5, "optimizer": "sgd"}),
    ]
    append("logs/a", framed(*(one("loss/total", simple_value=x) for x in losses), *others, *notes))
    for folder, values in (("train", [1.5, 0.7]), ("validation", [2.5, 0.9])):
        append(f"logs/keras/{folder}", framed(*(scalar_pb("epoch_loss", x) for x in values)))

    runs = json.loads(run("import logs --json"))

    assert [tuple(found.values()) for found in runs] == [(1, 1, "a", 9), (1, 2, "keras", 4)]
    assert (client.get_experiment(1).name, client.get_trial(1).state.name) == ("logs", "COMPLETED")
    trial, theirs = client.get_trial(1), EventAccumulator("logs/a").Reload()
    expected = [(e.wall_time, e.step, e.value) for e in theirs.Scalars("loss/total")]
    np.testing.assert_array_equal(points(trial.series("loss/total")), expected)
    assert trial.hparams == {"lr": 0.5, "optimizer": "sgd"}
    assert [row.text for row in local_store().results.logs(1)] == ["note: first", "note: second"]
    image, bars = local_store().media.of_trial(1)
    (their_image,), (their_bars,) = theirs.Images("samples/cat"), theirs.Histograms("weights")
    assert (image.step, image.time) == (their_image.step, their_image.wall_time)
    assert local_store().media.data(image.id) == their_image.encoded_image_string
    assert (
        json.loads(local_store().media.data(bars.id))["counts"] == their_bars.histogram_value.bucket
    )
    for folder, group in (("train", "training"), ("validation", "validation")):
        tensors = EventAccumulator(f"logs/keras/{folder}").Reload().Tensors("epoch_loss")
        expected = [(e.wall_time, e.step, make_ndarray(e.tensor_proto)) for e in tensors]
        ours = client.get_trial(2).series("epoch_loss", group)
        np.testing.assert_array_equal(points(ours), expected)


def test_importing_again_adds_only_what_has_been_written_since(run, caplog):
    data = framed(*(one("loss", simple_value=x) for x in range(4)))
    append("logs", data[:-5])
    (first,) = import_tensorboard("logs", name="old runs", project="archive")
    assert (first.new_events, client.get_experiment(1).name) == (3, "old runs")
    assert "0 imported, 1 with nothing new" in run("import logs")
    assert len(local_store().attempts.of_trial(1)) == 1
    assert not caplog.text

    append("logs", data[-5:] + bytes(100))
    assert "1 imported" in run("import logs")
    assert f"read up to byte {len(data)}" in caplog.text
    assert client.get_trial(1).series("loss").value.tolist() == [0, 1, 2, 3]
    assert len(client.list_experiments()) == 1


def test_checkpoints_come_before_events_and_tensorboard_is_optional(run, monkeypatch, tmp_path):
    append("old/tensorboard", framed(one("loss", simple_value=1)))
    (checkpoint := tmp_path / "old" / str(uuid.uuid4())).mkdir()
    (checkpoint / "metadata.json").write_text('{"steps_completed": 5}')
    (checkpoint / "weights").write_text("1 2 3")
    assert "Checkpoints: 1 imported" in run("import old")

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorboard", None)
        assert "[tensorboard]" in run("import old --tensorboard", status=1)
    assert "Runs: 1 imported" in run("import old --tensorboard")
    with pytest.raises(LookupError, match="no TensorBoard events"):
        import_tensorboard(checkpoint)
