import json
import math
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from undeterred import cli, client, core
from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.link.base import open_link
from undeterred.tracking import media

RGBA = np.random.default_rng(0).integers(0, 256, (5, 7, 4), dtype=np.uint8)
RGB, GREY = RGBA[:, :, :3], RGBA[:, :, 0]


def pixels(value, **options):
    kind, data = media.image(value, **options)
    assert data.startswith(b"\x89PNG")
    return np.asarray(media.load(kind, data))


def parsed(encoded):
    """As a browser does, which knows no NaN."""
    return json.loads(encoded[1], parse_constant=pytest.fail)


def log(link, encoded, title="t", series="s", step=0):
    link.append(records.Media(encoded[0], title, series, step, time.time(), encoded[1]))


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path):
    for expected in (RGB, RGBA):
        chw = expected.transpose(2, 0, 1)
        learned = torch.tensor(chw / 255, requires_grad=True)
        for form in (expected, chw, expected / 255, learned, torch.tensor(expected).long()):
            np.testing.assert_array_equal(pixels(form), expected)
    for form in (GREY, GREY[None], GREY[:, :, None], GREY.tolist(), Image.fromarray(GREY)):
        np.testing.assert_array_equal(pixels(form), GREY)
    Image.fromarray(RGB).save(tmp_path / "a.bmp")
    for form in (tmp_path / "a.bmp", str(tmp_path / "a.bmp"), Image.fromarray(RGB).convert("CMYK")):
        np.testing.assert_array_equal(pixels(form), RGB)


def test_the_range_of_an_image_widens_to_fit_its_values():
    assert pixels([[True, False]]).tolist() == [[255, 0]]
    assert pixels(torch.tensor([[0.25, 0.5]], dtype=torch.bfloat16)).tolist() == [[64, 128]]
    assert pixels([[-1.0, 0.0, 1.0]]).tolist() == [[0, 128, 255]]
    assert pixels(Image.fromarray(np.float32([[0, 100, 255]]))).tolist() == [[0, 100, 255]]
    assert pixels(np.uint16([[0, 13107, 65535]])).tolist() == [[0, 51, 255]]
    assert pixels([[math.nan, math.inf, -math.inf, 0.2]]).tolist() == [[0, 255, 0, 51]]


def test_an_ambiguous_shape_follows_its_library_or_the_layout():
    block = RGBA[:3]
    np.testing.assert_array_equal(pixels(block), block)
    np.testing.assert_array_equal(pixels(torch.tensor(block), layout="HWC"), block)
    np.testing.assert_array_equal(pixels(torch.tensor(block)), block.transpose(1, 2, 0))
    np.testing.assert_array_equal(pixels(block, layout="CHW"), block.transpose(1, 2, 0))


def test_histograms_agree_with_numpy_and_count_what_is_not_finite():
    values = np.random.default_rng(1).normal(size=500)
    counts, edges = np.histogram(values, 64)
    spoiled = torch.tensor([*values, math.nan, math.nan, math.inf], requires_grad=True)
    assert parsed(media.histogram(spoiled)) == {
        "counts": counts.tolist(),
        "edges": edges.tolist(),
        "labels": None,
        "nan": 2,
        "negative_infinity": 0,
        "positive_infinity": 1,
    }
    for awkward in ([], [3, 3], [1e300] * 2, [-1.7e308, 1.7e308], [1, 1 + 2e-16], [0, 5e-324]):
        found = parsed(media.histogram(awkward))
        assert sum(found["counts"]) == len(awkward)
        assert len(found["edges"]) == len(found["counts"]) + 1
    binned = parsed(media.histogram_of_counts([1, 2.5], [0, 1, math.inf], ["a", 7]))
    assert binned["counts"] == [1, 2.5]
    assert (binned["edges"], binned["labels"]) == ([0, 1, {"$float": "Infinity"}], ["a", "7"])


def test_every_form_of_a_table_gives_the_same_cells():
    columns = {"name": ["NaN", "<b>"], "loss": np.array([math.nan, 0.1])}
    rows = [["NaN", {"$float": "NaN"}], ["<b>", 0.1]]
    frame = pd.DataFrame(columns)
    listed = [list(columns), *zip(*columns.values(), strict=True)]
    for form in (columns, frame, frame.set_index("name"), frame.to_dict("records"), listed):
        assert parsed(media.table(form)) == {"columns": ["name", "loss"], "rows": rows}
    assert parsed(media.table([{"a": 1}, {"b": torch.tensor(2)}]))["rows"] == [[1, None], [None, 2]]
    gaps = pd.DataFrame({"n": pd.array([1, None]), "t": pd.to_datetime(["2020-01-02", None])})
    assert parsed(media.table(gaps))["rows"] == [[1, "2020-01-02T00:00:00"], [None, None]]


def test_figures_are_kept_or_drawn_and_left_as_they_were():
    import plotly.graph_objects as go
    from matplotlib.figure import Figure

    chart = go.Figure(go.Scatter(x=np.arange(2), y=[1, math.nan]), {"template": {}})
    assert parsed(media.figure(chart)) == json.loads(chart.to_json())
    days = np.array(["2020-01-02"], "datetime64[ns]")
    (trace,) = parsed(media.figure({"data": [{"x": days, "y": np.float32([math.inf])}]}))["data"]
    assert trace == {"x": ["2020-01-02T00:00:00.000000000"], "y": [None]}

    drawing = Figure(figsize=(2, 1), dpi=20, facecolor="red")
    axes = drawing.subfigures().add_subplot()
    axes.set_axis_off()
    for form in (drawing, axes):
        picture = media.load(*media.figure(form))
        assert (picture.size, picture.getpixel((0, 0))) == ((40, 20), (255, 0, 0, 255))
    assert drawing.axes == [axes]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: media.image("absent.png"), "absent.png"),
        (lambda: media.image(np.zeros((2, 3, 8, 8))), "one by one"),
        (lambda: media.image(np.zeros((2, 8, 8))), "1, 3 or 4 channels"),
        (lambda: media.image(RGB, "CHW"), "as CHW"),
        (lambda: media.image(RGB, "rgb"), "'CHW' or 'HWC'"),
        (lambda: media.image(None), "real numbers"),
        (lambda: media.histogram([1], bins=0), "from 1 up"),
        (lambda: media.histogram_of_counts([1, 2], [0, 1]), "need 3 edges"),
        (lambda: media.histogram_of_counts([1], [0, math.nan]), "rising order"),
        (lambda: media.table([["a", "b"], [1]]), "Row 1"),
        (lambda: media.table({"a": [1], "b": []}), "one length"),
        (lambda: media.table({"a": "text"}), "Column 'a'"),
        (lambda: media.confusion_matrix([[1, 2], [3]]), "one length"),
        (lambda: media.confusion_matrix(np.eye(2), ["a"]), "2 labels"),
        (lambda: media.figure([1]), "plotly or matplotlib"),
        (lambda: media.figure({"x": 1}), "traces"),
        (lambda: media.figure({"data": [{"name": "x" * 2**26}]}), "limit is 64 MiB"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_media_comes_back_from_the_client_and_the_command_line(tmp_path, monkeypatch, capsys):
    with core.init() as context:
        log(context._attempt.link, media.image(RGB), "../samples", "a/b", step=10)
        log(context._attempt.link, media.image(GREY), "../samples", "a/b", step=0)
        log(context._attempt.link, media.table({"x": [math.inf, "Infinity", {"$float": "1"}]}))
        log(context._attempt.link, media.confusion_matrix(torch.eye(2), np.array(["a", "b"])))
        log(context._attempt.link, media.histogram([1, 2, 2], bins=2))
        log(context._attempt.link, media.figure({"data": []}))
    trial = client.get_trial(1)
    np.testing.assert_array_equal(trial.image("../samples", "a/b", step=10), RGB)
    np.testing.assert_array_equal(trial.image("../samples", "a/b", step=0), GREY)
    np.testing.assert_array_equal(trial.figure("../samples", "a/b"), GREY)
    assert trial.table("t", "s")["rows"] == [[math.inf], ["Infinity"], [{"$float": "1"}]]
    assert trial.confusion_matrix("t", "s") == {"matrix": [[1, 0], [0, 1]], "labels": ["a", "b"]}
    assert trial.histogram("t", "s")["counts"] == [1, 2]
    assert trial.figure("t", "s") == {"data": [], "layout": {}}
    for place, hint in {
        ("samples", "a/b"): "Did you mean '../samples'",
        ("../samples", "a/c"): "Did you mean 'a/b'",
        ("../samples", "a/b", 9): "nearest step is 10",
        ("t", "s"): "no image with title 't'",
    }.items():
        with pytest.raises(NotFoundException, match=hint):
            trial.image(*place)

    out = tmp_path / "out"
    command = f"undeterred trial media 1 --title ../samples --json -o {out}"
    monkeypatch.setattr(sys, "argv", command.split())
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    first, second = json.loads(capsys.readouterr().out)
    assert (first["step"], second["step"], second["size"]) == (0, 10, len(media.image(RGB)[1]))
    assert second["path"] == str(out / "%2E.%2Fsamples" / "a%2Fb" / "step10-1.png")
    np.testing.assert_array_equal(Image.open(second["path"]), RGB)


@pytest.mark.parametrize(("holds_whole_state", "kept"), [(True, [1, 50]), (False, [1, 2, 50])])
def test_media_rolls_back_with_its_attempt(holds_whole_state, kept):
    with core.init() as context:
        link, item = open_link(context._attempt.link.spec), media.histogram([1])
        log(link, item, step=1)
        log(link, item, step=50)
        replays_after = time.time() if holds_whole_state else None
        link.commit_checkpoint(link.begin_checkpoint(), 5, time.time(), {}, replays_after)
        log(link, item, step=2)
        store = Store()
        successor = Journal(store.home.journals, store.attempts.start(1).uuid)
        log(link, item, step=3)
        log(successor, item, step=99)
        link.close()
        successor.close()
    assert [item.step for item in client.get_trial(1).list_media()] == [*kept, 99]
