import importlib
import io
import pickle
import sys

import msgspec
import numpy as np
import pytest
from support import printed

import undeterred
from undeterred import client
from undeterred.journal import records
from undeterred.link.base import open_link
from undeterred.tracking import Run, capture, scripts
from undeterred.tracking.patching import Guard, once_imported, patched
from undeterred.tracking.summaries import records_of

torch = pytest.importorskip("torch")
pytest.importorskip("tensorboard")
QUIET = dict.fromkeys(("arguments", "git", "packages", "command", "console", "resources"), False)


def points(trial):
    found = {name: trial.series(name) for _, name in trial.series_names()}
    return {k: list(zip(s.step.tolist(), s.value.tolist(), strict=True)) for k, s in found.items()}


def test_writers_calls_become_the_runs(tmp_path, caplog):
    pixels = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
    with undeterred.init(capture=QUIET):
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(tmp_path / "train") as writer, SummaryWriter(tmp_path / "val") as other:
            writer.add_scalar("loss", 0.5, 1)
            writer.add_scalar("loss", 0.1, 2, new_style=True, double_precision=True)
            other.add_scalar("loss", 2, 1)
            writer.add_scalars("norm", {"a": torch.tensor(1.0), "b": 2}, global_step=3)
            writer.add_image("samples/worst", pixels, 4, dataformats="HWC")
            writer.add_histogram("weights", np.array([0.0, 1, 1, 4]), 5, bins=4)
            writer.add_text("note", "warm")
            writer.add_hparams({"layers": 3, "lr": 0.5, "act": "relu"}, {"best": 0.25})
    with SummaryWriter(tmp_path / "train") as writer:
        writer.add_scalar("loss", 9, 9)

    trial = client.get_trial(1)
    assert points(trial) == {
        "loss": [(1, 0.5), (2, 0.1)],
        "val/loss": [(1, 2)],
        "norm/a": [(3, 1)],
        "norm/b": [(3, 2)],
        "best": [(0, 0.25)],
    }
    assert np.array_equal(trial.image("samples", "worst", 4), pixels)
    histogram = trial.histogram("weights", "weights", 5)
    assert (histogram["counts"], histogram["edges"]) == ([1, 2, 0, 1], [0, 1, 2, 3, 4])
    assert printed(1) == ["note: warm"]
    assert trial.hparams == {"layers": 3, "lr": 0.5, "act": "relu"}
    assert not caplog.records


def test_a_name_past_the_limit_costs_one_warning_and_only_its_own_points(tmp_path, caplog):
    from torch.utils.tensorboard import SummaryWriter

    with undeterred.init(capture=QUIET), SummaryWriter(tmp_path) as writer:
        writer.add_scalar("x" * 1201, 1, 1)
        writer.add_hparams({}, {"y" * 1201: 2, "loss": 3})

    assert points(client.get_trial(1)) == {"loss": [(0, 3)]}
    (warning,) = caplog.messages
    assert "the limit is 1,200 bytes" in warning


def test_a_managed_trials_own_metrics_and_hparams_are_left_alone(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    link = open_link(msgspec.structs.replace(scripts.begin(hparams={"lr": 1}), managed=True))
    run = Run(1, link)
    with (
        capture.start(run._recorder, capture.IN_A_TRIAL),
        capture.start(run._recorder, capture.switches(True)),
        SummaryWriter(tmp_path / "events") as writer,
    ):
        run.log({"loss": 1}, step=1)
        writer.add_scalar("loss", 2, 1)
        writer.add_hparams({"lr": 5}, {})
    link.close()
    trial = client.get_trial(1)
    assert points(trial) == {"loss": [(1, 1)], "tensorboard/loss": [(1, 2)]}
    assert trial.hparams == {"lr": 1}


def test_tensorflow_2_summaries_are_read():
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.histogram.summary_v2 import histogram_pb
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.plugins.text.summary_v2 import text_pb

    parts = (histogram_pb("h", [0, 0, 2], buckets=2), text_pb("t", "hi"), scalar_pb("s", 0.5))
    summary = Summary(value=[part.value[0] for part in parts])
    histogram, text, scalars = records_of(summary, 7, 1.0, prefix="val/")
    assert (histogram.title, histogram.series, histogram.step) == ("val", "h", 7)
    assert b"[0.0,1.0,2.0]" in histogram.data.replace(b" ", b"")
    assert text.lines == ["val/t: hi"]
    assert scalars == records.Scalars("training", 7, 1.0, {"val/s": 0.5})


def test_saved_files_become_references(tmp_path, monkeypatch, home, caplog):
    monkeypatch.chdir(tmp_path)
    original = torch.save
    with undeterred.init(capture={**QUIET, "torch_save": "*.pt"}) as run:
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        assert pickle.loads(pickle.dumps(original)) is original
        torch.save(1, "a.pt")
        with (tmp_path / "b.pt").open("wb") as file:
            torch.save(obj=2, f=file)
        torch.save(3, io.BytesIO())
        torch.save(4, tmp_path / "optimizer.bin")
        torch.save(5, run._recorder.link.begin_checkpoint() / "state.pt")
        with pytest.raises(RuntimeError, match="does not exist"):
            torch.save(6, "missing/c.pt")
    assert torch.save is original
    artifacts = client.get_trial(1).list_artifacts()
    assert {a.name: torch.load(a.load()) for a in artifacts} == {"a.pt": 1, "b.pt": 2}
    assert not caplog.records


def test_saving_a_file_again_never_displaces_the_copy_that_was_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with undeterred.init(capture={**QUIET, "torch_save": True}) as run:
        torch.save("best", "model.pt")
        run.log_artifact("model.pt", "model.pt")
        torch.save("worse", "model.pt")
    assert torch.load(client.get_trial(1).artifact("model.pt").load()) == "best"


def test_a_module_imported_later_is_patched_and_keeps_its_loader(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    guard, seen = Guard("test"), []

    def patches(module):
        return [patched(module, "double", guard.after(lambda *call: seen.append(call)))]

    with (
        once_imported("imported_later", guard, patches),
        once_imported("imported_later", guard, patches),
    ):
        module = importlib.import_module("imported_later")
        assert module.double(2) == 4
    del sys.modules["imported_later"]
    assert (module.double(3), seen) == (6, [(4, 2)] * 2)
    assert type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_writers_whose_folders_share_a_name_share_no_series(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with undeterred.init(capture=QUIET):
        for value, (folder, tag) in enumerate(
            [("a/train", "loss"), ("a/val", "loss"), ("b/val", "loss"), ("a/train/", "val/loss")]
        ):
            with SummaryWriter(f"{tmp_path}/{folder}") as writer:
                writer.add_scalar(tag, value, 1)
    assert points(client.get_trial(1)) == {
        "loss": [(1, 0)],
        "val/loss": [(1, 1)],
        "b/val/loss": [(1, 2)],
        "train/val/loss": [(1, 3)],
    }


def test_writers_in_one_folder_share_a_series_only_to_continue_it(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    folder = tmp_path / "logs"
    with undeterred.init(capture=QUIET):
        with SummaryWriter(folder) as first, SummaryWriter(folder) as second:
            for writer, value, step in [(first, 1, 0), (second, 2, 0), (second, 2, 1)]:
                writer.add_scalar("loss", value, step)
            first.add_scalar("loss", 1, 1)
        for value, step in [(3, 1), (4, 2), (5, 0)]:
            with SummaryWriter(folder) as later:
                later.add_scalar("loss", value, step)
    assert points(client.get_trial(1)) == {
        "loss": [(0, 1), (1, 1), (1, 3), (2, 4)],
        "logs (2)/loss": [(0, 2), (1, 2)],
        "logs (3)/loss": [(0, 5)],
    }
