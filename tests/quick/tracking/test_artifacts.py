import datetime
import decimal
import json
import math
import os
import shutil
import sys
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from undeterred import cli, client, core
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException, StorageError, UndeterredError
from undeterred.journal.records import Outcome
from undeterred.link.base import open_link
from undeterred.tracking.artifacts import refer, save

TREE = {"a.txt": "a", ".hidden": "h", "deep/b.txt": "b", "deep/c.bin": "c"}


@pytest.fixture
def link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with core.init() as context:
        yield context._attempt.link


def stored(link, value, **options):
    save(link, "it", value, **options)
    return client.get_trial(1).artifact("it")


def plant(folder):
    for name, text in TREE.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return Path(folder)


def texts(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_dicts_come_back_the_same_from_strict_json(link):
    value = {
        "labels": {0: "cat", (1, 2): None, "0": {"$tuple": [1]}},
        "numbers": (math.nan, -math.inf, -0.0, 2**80, 0.1 + 0.2, True),
        "others": [{1}, b"\xff", Path("a"), datetime.date(2020, 1, 2), "\udcff"],
        "array": np.float32([[1.5, math.nan]]),
    }
    artifact = stored(link, value, metadata={"v": np.int8(2)})
    assert repr(artifact.load()) == repr(value)
    assert (artifact.kind, artifact.metadata) == ("dict", {"v": 2})
    assert json.loads(artifact.download().read_text(), parse_constant=pytest.fail)
    assert json.loads(stored(link, [{"a": np.int64(1)}]).download("o").read_text()) == [{"a": 1}]


def test_frames_come_back_equal(link):
    times = pd.date_range("2020-10-25 01:00", periods=3, freq="h", tz="Europe/Paris", name="when")
    frame = pd.DataFrame(
        {
            "float": [0.1 + 0.2, math.nan, -math.inf],
            "small": np.float16([1, 2, 3]),
            "nullable": pd.array([2**63 + 1, None, 0], "UInt64"),
            "flag": pd.array([True, None, False]),
            "text": ["", None, "NaN"],
            "string": pd.array(["a", None, "\n"], "string"),
            "objects": pd.Series(["a", "b", "c"], dtype=object),
            "mixed": [(1, 2), decimal.Decimal("1.10"), pd.NaT],
            "lists": [[1], [2], [3]],
            "grade": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
            "bins": pd.cut([1, 5, 9], 2),
            "naive": pd.to_datetime(["2020-01-01 00:00:00.000000001", None, None]),
            "zoned": times,
            "span": times - times[0],
            "month": pd.PeriodIndex(["2020-01", None, "2020-03"], freq="M"),
            "sparse": pd.arrays.SparseArray([0, 0, 1]),
            7: [1j, 2, 3],
        }
    )
    frame.attrs = {"unit": "m"}
    for form in (
        frame,
        frame.set_axis(times),
        frame.set_index(["grade", "text"]),
        frame.set_index("objects")[["float", "float"]],
        frame.groupby("bins", observed=False).agg({"float": ["min", "max"]}),
        frame.iloc[:0],
        frame[[]],
        pd.DataFrame(),
    ):
        loaded = stored(link, form).load()
        exactly = {"check_exact": True, "check_index_type": True, "check_column_type": True}
        pd.testing.assert_frame_equal(loaded, form, **exactly)
        assert loaded.attrs == form.attrs


def test_arrays_tensors_images_and_bytes_come_back_as_they_were(link):
    for array in (np.eye(2, 3, dtype="f2").T, np.array("é"), np.ones(2, "i1,M8[s]")):
        np.testing.assert_array_equal(stored(link, array).load(), array, strict=True)
    weights = torch.arange(6.0).reshape(2, 3).div(7).requires_grad_()
    narrow = (weights.bfloat16().T, weights.bfloat16()[1, 1], weights.to(torch.float8_e4m3fn))
    for tensor in (weights, weights > 0.3, (weights * 1j).conj(), *narrow):
        loaded = stored(link, tensor).load()
        assert (loaded.dtype, loaded.tolist()) == (tensor.dtype, tensor.tolist())
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), dtype=np.uint8))
    for mode in ("RGB", "1", "P", "F", "I", "CMYK"):
        image = noise.convert(mode)
        loaded = stored(link, image).load()
        assert (loaded.mode, loaded.size, loaded.tobytes()) == (mode, (5, 4), image.tobytes())
    assert stored(link, b"\0\xff").load() == b"\0\xff"


def test_files_folders_and_globs_give_private_copies(link):
    folder = plant("out[1]")
    (folder / "empty").mkdir()
    artifact = stored(link, folder)
    assert (artifact.kind, artifact.files, artifact.size) == ("folder", dict.fromkeys(TREE, 1), 4)
    (artifact.load() / "a.txt").write_text("spoiled")
    assert texts(artifact.load()) == TREE
    assert (artifact.load() / "empty").is_dir()
    assert stored(link, "out[1]/deep/b.txt").load().name == "b.txt"
    plant("data")
    assert texts(stored(link, "data/**/*.txt").load()) == {"a.txt": "a", "deep/b.txt": "b"}
    assert texts(stored(link, Path("data/deep/*").absolute()).load()) == texts("data/deep")


def test_the_store_is_left_out_of_a_folder_that_holds_it(link, home, caplog):
    plant(".")
    save(link, "earlier", "a.txt")
    assert texts(stored(link, "**/*.txt").load()) == {"a.txt": "a", "deep/b.txt": "b"}
    with pytest.raises(ValueError, match="it is the store's"):
        save(link, "it", home / "journals", delete_after_upload=True)
    with pytest.raises(ValueError, match="Only the store's own files match"):
        save(link, "it", home / "trials/1/artifacts/*/*", delete_after_upload=True)
    assert texts(stored(link, ".", delete_after_upload=True).load()) == TREE
    assert "files of the store" in caplog.text
    assert [path.name for path in Path().iterdir()] == ["store"]
    assert client.get_trial(1).artifact("earlier").load().read_text() == "a"
    assert (
        texts(stored(link, plant(home / "trials/1/work"), delete_after_upload=True).load()) == TREE
    )


def test_delete_after_upload_takes_only_what_is_safely_stored(link, monkeypatch, caplog):
    data, out = plant("data"), plant("out")
    (out / "linked").symlink_to(data.absolute() / "deep")
    (out / "one").symlink_to(data.absolute() / "a.txt")
    expected = TREE | {"linked/b.txt": "b", "linked/c.bin": "c", "one": "a"}
    assert texts(stored(link, out, delete_after_upload=True).load()) == expected
    assert not out.exists()
    assert texts(data) == TREE

    def refuse(record):
        raise StorageError("The disk is full.")

    append = link.append
    monkeypatch.setattr(link, "append", refuse)
    with pytest.raises(StorageError):
        save(link, "it", "data/a.txt", delete_after_upload=True)
    assert texts(data) == TREE

    def append_as_it_grows(record):
        (data / "a.txt").write_text("longer")
        append(record)

    monkeypatch.setattr(link, "append", append_as_it_grows)
    save(link, "it", "data/**/*.txt", delete_after_upload=True)
    assert texts(data) == {"a.txt": "longer", ".hidden": "h", "deep/c.bin": "c"}
    save(link, "vocab", {}, delete_after_upload=True)
    assert "changed while being stored" in caplog.text
    assert "delete_after_upload has no effect: artifact 'vocab'" in caplog.text


def test_what_cannot_be_stored_is_refused_and_loses_nothing(link, home):
    save(link, "it", b"kept")
    (plant("loop") / "deep/up").symlink_to("..")
    (plant("dangling") / "gone").symlink_to("nowhere")
    os.mkfifo(plant("piped") / "pipe")
    cycle = []
    cycle.append(cycle)
    for value, message in [
        *((text, "No file matches") for text in ("modle.pt", "", "*.nothing", "words " * 999)),
        ("loop", "links to a folder above"),
        ("loop/**/b.txt", "links to a folder above"),
        ("dangling", "links to nothing"),
        ("piped", "not a regular file"),
        (torch.nn.ReLU(), "this ReLU .* Nothing is pickled"),
        ({"w": torch.ones(1)}, "type Tensor"),
        ([pd.NaT], "holds NaT"),
        (cycle, "holds itself"),
        (np.array([None]), "dtype is object"),
        (np.ma.masked_less([1, 2], 2), "masked"),
        (torch.eye(2).to_sparse(), "dense"),
        (pd.DataFrame({"f": [len]}), "type builtin_function"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            save(link, "it", value, delete_after_upload=True)
    with pytest.raises(ValueError, match="name must be UTF-8"):
        save(link, "\udcff", b"")
    with pytest.raises(TypeError, match="metadata must be a dict"):
        save(link, "it", b"", [len])
    assert client.get_trial(1).artifact("it").load() == b"kept"
    assert len(list(home.glob("trials/1/artifacts/*"))) == 1
    assert texts("dangling") == TREE


@pytest.mark.skipif(sys.platform == "darwin", reason="Its file system allows only UTF-8.")
def test_a_file_name_that_is_not_utf8_is_named(link):
    (plant("out") / "\udcff").touch()
    with pytest.raises(ValueError, match="not UTF-8"):
        save(link, "it", "out")
    folder = shutil.copytree("out", link.begin_checkpoint(), dirs_exist_ok=True)
    with pytest.raises(StorageError, match="not UTF-8"):
        link.commit_checkpoint(folder, 1, 0.0, {})


def test_references_keep_no_credentials(link):
    for given, kept in {
        "s3://bucket/a@b.pt": "s3://bucket/a@b.pt",
        "https://host:8080/a@b": "https://host:8080/a@b",
        "abfs://box@account/a": "abfs://box@account/a",
        "s3://KEY:sec/ret@bucket/a": "s3://bucket/a",
        "https://me:p@ss@host/a?id=3&X-Amz-Signature=x#token=y": "https://host/a?id=3",
        "https://token@host/a": "https://host/a",
    }.items():
        artifact = stored(link, given)
        assert (artifact.kind, artifact.load(), artifact.size) == ("reference", kept, 0)
    with pytest.raises(UndeterredError, match="only refers to https://host/a"):
        artifact.download()


def test_files_go_with_their_artifact_but_never_a_references_target(tmp_path):
    outside, target = tmp_path / "outside", plant(tmp_path / "data")
    with core.init() as context:
        link = open_link(
            msgspec.structs.replace(context._attempt.link.spec, artifact_storage=str(outside))
        )
        refer(link, "it", target)
        old = stored(link, b"old")
        refer(link, "data", target)
        assert stored(link, b"new").load() == b"new"
        with pytest.raises(NotFoundException, match="fetch it again"):
            old.load()

        store = Store()
        successor = store.attempts.start(1)
        refer(link, "it", target)
        assert stored(link, b"from a revoked attempt").load() == b"new"
        assert list(texts(outside).values()) == ["new"]
        assert client.get_trial(1).artifact("data").load() == target
        link.close()
    store.attempts.end(successor, Outcome.COMPLETED, State.COMPLETED)
    client.get_experiment(1).delete()
    assert list(outside.iterdir()) == []
    assert texts(target) == TREE


def test_downloads_are_checked_and_overwrite_nothing(link, home, monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["undeterred", "trial", *line.split()])
        capsys.readouterr()
        with pytest.raises(SystemExit):
            cli.main()
        return "".join(capsys.readouterr())

    save(link, "../up", plant("data"), {"v": 1})
    (listed,) = json.loads(run("artifacts 1 --json"))
    assert (listed["name"], listed["size"], listed["metadata"]) == ("../up", 4, {"v": 1})
    for _ in range(2):
        assert run("download-artifact 1 ../up -q") == "artifacts/%2E.%2Fup\n"
    assert texts("artifacts/%2E.%2Fup") == TREE
    assert "Did you mean '../up'?" in run("download-artifact 1 ./up")
    Path("data/a.txt").write_text("mine")
    assert "a.txt is not that of artifact" in run("download-artifact 1 ../up -o data")
    assert Path("data/a.txt").read_text() == "mine"

    artifact = stored(link, b"sound")
    next(home.rglob("value.bin")).write_bytes(b"rot")
    for read in (artifact.load, artifact.download):
        with pytest.raises(StorageError, match="has changed since"):
            read()
    assert texts("artifacts/it") == {}
