import csv
import io
import math
import subprocess

import numpy as np
import pytest
from curve_support import Recording
from server_support import Server

from undeterred.journal import records
from undeterred.journal.records import Split
from undeterred.storage import snapshot
from undeterred.system.home import Home

ODD_NAME = '=<b>a/"b"&c=1%'
SECRET = "a-secret-that-stays-hidden"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("series") / "store") as running:
        yield running


@pytest.fixture(scope="module")
def trial(server):
    with Recording(server.home) as recorded:
        recorded.series("loss", np.arange(300) / 7)
        recorded.series("loss", [0.5, math.nan, -math.inf], [100, 200, 300], group="validation")
        recorded.series(ODD_NAME, np.r_[np.arange(9000) / 3, math.nan])
    return recorded.id


def test_a_spike_and_a_nan_in_ten_million_points_show_at_their_steps(server):
    values = np.ones(10_000_000)
    values[[1_234_567, 7_654_321]] = 50, math.nan
    with Recording(server.home) as long:
        for start in range(0, len(values), 500_000):
            steps = np.arange(start, start + 500_000)
            long.series("loss", values[steps], steps, steps + 1)
    (curve,) = server.get("curves", trial=long.id, name="loss")
    assert (curve["points"], curve["x"][0], curve["x"][-1]) == (10_000_000, 0, 9_999_999)
    line = dict(zip(curve["x"], curve["value"], strict=True))
    assert len(line) <= 2002
    assert {step: value for step, value in line.items() if value != 1} == {1_234_567: 50}
    assert curve["not_finite"] == [{"x": 7_654_321, "value": "NaN", "points": 1}]
    assert max(curve["means"]["value"]) == pytest.approx(1 + 49 / 10_000)

    (detail,) = server.get("curves", trial=long.id, name="loss", start=1_234_565.5, end=1_234_568)
    assert (detail["x"], detail["value"]) == ([1_234_566, 1_234_567, 1_234_568], [1, 50, 1])


def test_short_series_come_whole_for_every_trial_that_has_them(server, trial):
    with Recording(server.home) as other:
        other.series("loss", [3.0], seconds=[2])
        assert server.get("series", trial=[trial, other.id])["running"]
    listing = server.get("series", trial=[trial, other.id])
    assert not listing["running"]
    assert [(s["group"], s["name"], s["points"]) for s in listing["series"]] == [
        ("training", "loss", 301),
        ("validation", "loss", 3),
        ("training", ODD_NAME, 9001),
    ]
    training, validation, single = server.get("curves", trial=[trial, other.id], name="loss")
    assert (training["x"], training["means"]) == (list(range(300)), None)
    assert training["value"] == [step / 7 for step in range(300)]
    marks = [(mark["x"], mark["value"]) for mark in validation["not_finite"]]
    assert (validation["x"], marks) == ([100], [(200, "NaN"), (300, "-Infinity")])
    assert (single["trial_id"], single["value"]) == (other.id, [3])
    assert server.get("curves", trial=trial, name="loss", group="validation") == [validation]
    (timed,) = server.get("curves", trial=other.id, name="loss", axis="time")
    assert timed["x"] == pytest.approx([2], abs=1e-5)


def test_a_whole_series_downloads_as_csv(server, trial):
    response = server.http.get(f"/api/v1/trials/{trial}/series.csv", params={"name": ODD_NAME})
    assert response.headers["content-disposition"].startswith("attachment;")
    header, *rows, last = csv.reader(io.StringIO(response.text))
    assert (header, last[:2]) == (["step", "value", "time"], ["9000", "NaN"])
    assert [(int(s), float(v)) for s, v, _ in rows] == [(step, step / 3) for step in range(9000)]


def test_bad_requests_are_refused_with_their_cause(server, trial):
    loss, huge = f"curves?trial={trial}&name=loss", 10**30
    refusals = {
        f"{loss}&start=5&end=4": (400, "No window"),
        f"{loss}&start=nan": (400, "No window"),
        f"{loss}&points=1": (400, "points"),
        f"{loss}&axis=epoch": (400, "axis"),
        f"curves?trial={trial}": (400, "name"),
        "series?" + "trial=1&" * 201: (400, "at most 200"),
        f"{loss}&trial={huge}": (404, "no trial"),
        f"series?trial={huge}": (404, "no trial"),
        f"trials/{huge}/milestones": (404, "no trial"),
        f"trials/{huge}/series.csv?name=loss": (404, "no training series"),
        f"comparisons/settings?trial={huge}": (404, "no trial"),
        f"comparisons/splits?trial={huge}": (404, "no trial"),
        f"comparisons/code?old={trial}&new={huge}": (404, "no trial"),
    }
    for path, (status, cause) in refusals.items():
        response = server.http.get(f"/api/v1/{path}")
        assert (response.status_code, cause in response.json()["error"]) == (status, True), path
    for window in ({"start": "inf"}, {"end": "-inf"}, {"start": 1e300}, {"start": 0.2, "end": 0.7}):
        found = server.get("curves", trial=trial, name="loss", group="training", **window)
        assert [curve["points"] for curve in found] == [0]


def test_settings_differ_by_leaf_and_secrets_stay_masked(server):
    shared = {"odd": math.nan, "width": 8}
    variables = {"environment": {"environment_variables": [f"API_TOKEN={SECRET}"]}}
    hparams = {**shared, "optimizer": {"lr": 0.1}, "flag": True, "extra": None}
    with Recording(server.home, "a", hparams, variables) as one:
        one.link.append(records.Packages({"numpy": "1.26", "torch": "2"}))
    hparams = {**shared, "width": 8.0, "optimizer": {"lr": 0.2}, "flag": 1}
    with Recording(server.home, "a", hparams) as two:
        two.link.append(records.Packages({"numpy": "2.1", "torch": "2"}))
    with Recording(server.home) as bare:
        pass
    a, b = str(one.id), str(two.id)
    found = server.get("comparisons/settings", trial=[a, b])
    assert found["hparams"]["same"] == {"odd": "NaN", "width": 8}
    assert {row["name"]: row["values"] for row in found["hparams"]["different"]} == {
        "extra": {a: None},
        "flag": {a: True, b: 1},
        "optimizer.lr": {a: 0.1, b: 0.2},
    }
    (difference,) = found["config"]["different"]
    assert difference["name"] == "environment.environment_variables"
    assert SECRET not in str(found)
    assert server.get("comparisons/settings", trial=[a, b, bare.id])["packages"] == {
        "trial_ids": [one.id, two.id],
        "different": [{"name": "numpy", "values": {a: "1.26", b: "2.1"}}],
        "same": {"torch": "2"},
    }


def test_a_diff_of_snapshots_turns_one_into_the_other(server, tmp_path):
    versions = {
        "old": {"same": b"1\n", "model.py": b"a\nb\x0cb\r\nc", "gone": b"x\n", "data": b"\0a"},
        "new": {"same": b"1\n", "model.py": b"a\nb\x0cB\r\nc\nd", "fresh": b"y\n", "data": b"\0b"},
    }
    ids = {}
    for side, files in versions.items():
        (tmp_path / side).mkdir()
        for name, content in files.items():
            (tmp_path / side / name).write_bytes(content)
        saved = snapshot.save(Home(server.home), snapshot.list_code(tmp_path / side))
        with Recording(server.home, snapshot=saved) as recorded:
            ids[side] = recorded.id
    files = server.get("comparisons/code", **ids)["files"]
    assert [(file["path"], file["change"], file["diff"] is None) for file in files] == [
        ("data", "changed", True),
        ("fresh", "added", False),
        ("gone", "removed", False),
        ("model.py", "changed", False),
    ]
    subprocess.run(
        ["git", "apply"], input=files[-1]["diff"].encode(), cwd=tmp_path / "old", check=True
    )
    assert (tmp_path / "old/model.py").read_bytes() == versions["new"]["model.py"]
    assert server.get("comparisons/code", old=ids["old"], new=ids["old"])["files"] == []

    with Recording(server.home) as script:
        script.link.append(records.Provenance({"git": {"commit": "abc", "diff": "+x\n"}}))
    found = server.get("comparisons/code", old=ids["old"], new=script.id)
    assert (found["files"], found["old"]["commit"]) == (None, None)
    assert (found["new"]["commit"], found["new"]["uncommitted"]) == ("abc", "+x\n")


def test_splits_tell_who_trained_on_held_out_samples(server):
    ids = []
    for train, validation, length in [
        (range(8), [8, 9], 10),
        (range(1, 9), [0, 9, 1], 10),
        (range(10), [10], 11),
    ]:
        with Recording(server.home) as recorded:
            recorded.splits(
                train=Split(list(train), "Digits", length),
                validation=Split(validation, "Digits", length),
            )
        ids.append(recorded.id)
    a, b, _ = map(str, ids)
    found = server.get("comparisons/splits", trial=ids)
    assert [(s["name"], s["size"], s["shared"], s["trained_on_by"]) for s in found] == [
        ("train", 8, 8, {}),
        ("validation", 2, 2, {b: 1}),
        ("train", 8, 7, {}),
        ("validation", 3, 1, {a: 2, b: 1}),
        ("train", 10, None, {}),
        ("validation", 1, None, {}),
    ]
