import math

import numpy as np
import pytest
from browser_support import visit
from curve_support import Recording
from playwright.sync_api import expect
from web_support import HTML

SOON = {"timeout": 60_000}


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def drawn(page, title, condition="true"):
    """The traces of a chart, once `condition` holds of `traces` and `layout`."""
    element = chart(page, title).locator(".plot").element_handle()
    element.scroll_into_view_if_needed()
    script = f"({{data: traces, layout}}) => traces && ({condition}) && traces"
    return page.wait_for_function(script, arg=element).json_value()


def place_on_screen(page, title, x, y):
    return (
        chart(page, title)
        .locator(".plot")
        .evaluate(
            """(plot, [x, y]) => {
            const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
            const share = (value, [start, end]) => (value - start) / (end - start);
            return [
                area.left + area.width * share(x, plot.layout.xaxis.range),
                area.bottom - area.height * share(y, plot.layout.yaxis.range),
            ];
        }""",
            [x, y],
        )
    )


def test_a_run_shows_every_point_by_title_and_keeps_choices_in_the_url(page):
    visit(page, "trials/7")
    training, validation, nans = drawn(page, "loss")
    steps = [step for step in range(300) if step != 150]
    assert (training["x"], training["y"]) == (steps, [1 / (step + 1) for step in steps])
    assert (validation["x"], nans["x"]) == ([100, 200], [150])
    expect(chart(page, "loss").locator(".warnings")).to_have_text("1 NaN")
    expect(chart(page, "norm").get_by_role("switch")).to_have_text(["gradient", "weights"])
    expect(page.locator(".chart h3").nth(2)).to_have_text(HTML.partition("/")[0])

    page.mouse.move(*place_on_screen(page, "loss", 0, 1))
    expect(page.get_by_role("tooltip").locator(".nearest")).to_have_text("training1", **SOON)
    chart(page, "loss").get_by_text("CSV").click()
    with page.expect_download() as download:
        chart(page, "loss").get_by_role("link", name="validation").click()
    assert download.value.path().read_text().splitlines()[1].startswith("100,0.1,")

    page.get_by_label("Search series").fill("NORM")
    expect(page.locator(".chart")).to_have_count(1)
    page.get_by_role("switch", name="weights").click()
    page.get_by_label("Smoothing").fill("2")
    page.get_by_label("Log scale").check()
    page.get_by_label("Axis").select_option("time")
    page.reload()
    raw, smooth = drawn(page, "norm", "layout.yaxis.type === 'log'")
    assert raw["y"] == [step % 7 for step in range(300)]
    assert 0 < raw["x"][0] < 600
    weights = [0.5 ** np.arange(step, -1, -1) for step in range(300)]
    assert smooth["y"] == pytest.approx(
        [np.average(raw["y"][: len(w)], weights=w) for w in weights]
    )
    expect(page.locator(".warnings")).to_have_text("≤ 0 not shown")


def test_a_long_curve_shows_its_spike_and_zooming_fetches_detail(page, server):
    values = np.tile([0.0, 2.0], 100_000)
    values[[123_457, 170_001]] = 50, math.nan
    with Recording(server.home) as trial:
        trial.series("loss", values)
    visit(page, f"trials/{trial.id}?smooth=0.6")
    raw, smooth, nans = drawn(page, "loss")
    assert (raw["x"][raw["y"].index(50)], nans["x"]) == (123_457, [170_001])
    assert max(smooth["y"]) == pytest.approx(1 + 48 / 200)
    area, mark = (chart(page, "loss").locator(s).bounding_box() for s in (".nsewdrag", ".point"))
    for height in (place_on_screen(page, "loss", 123_457, 50)[1], mark["y"] + mark["height"] / 2):
        assert area["y"] <= height < area["y"] + area["height"] / 2

    page.mouse.move(*place_on_screen(page, "loss", 120_000, 25))
    page.mouse.down()
    page.mouse.move(*place_on_screen(page, "loss", 126_000, 25), steps=3)
    page.mouse.up()
    raw, *_ = drawn(page, "loss", "traces[0].x[0] > 119000 && traces[0].x.length > 1000")
    assert raw["x"][raw["y"].index(50)] == 123_457
    page.reload()
    drawn(page, "loss", "layout.xaxis.range[0] > 119000")
    plot = page.get_by_role("group", name="Chart of loss")
    for _ in range(2):
        plot.press("+")
    raw, *_ = drawn(page, "loss", "layout.xaxis.range[1] - layout.xaxis.range[0] < 1600")
    first, last = raw["x"][0], raw["x"][-1]
    assert raw["y"] == values[first : last + 1].tolist()
    plot.press("0")
    drawn(page, "loss", "traces[0].x[0] === 0")
    plot.press("+")
    drawn(page, "loss", "traces[0].x[0] > 0")
    plot.dblclick()
    drawn(page, "loss", "traces[0].x[0] === 0")
    assert "zoom" not in page.url


def test_curves_grow_live_and_mark_checkpoints_and_restarts(page, server):
    with Recording(server.home) as first:
        first.log(0, {"loss": 3.0})
        first.log(0, {"disk/used_percent": 5.0, "disk/read_bytes_per_second": 2e6}, "system")
        visit(page, f"trials/{first.id}")
        expect(chart(page, "loss").locator(".point")).to_be_visible(**SOON)
        page.get_by_role("switch", name="training").focus()
        first.log(5, {"loss": 2.0, "later": 1.0})
        first.checkpoint(5)
        drawn(page, "loss", "traces.length === 2")
        expect(chart(page, "later")).to_be_visible()
        expect(chart(page, "loss").get_by_role("switch")).to_be_focused()
    with Recording(server.home, resume=first.id) as second:
        second.log(9, {"loss": 1.0})
    page.reload()
    line, *marks = drawn(page, "loss")
    assert line["y"] == [3, 2, 1]
    assert {m["meta"]["marks"]: m["x"] for m in marks} == {"checkpoint": [5], "restart": [5]}

    page.get_by_role("tab", name="System").click()
    expect(chart(page, "disk bytes per second").locator(".ytick").last).to_contain_text(
        "MB/s", **SOON
    )
    expect(chart(page, "disk percent").locator(".ytick").last).to_contain_text("%", **SOON)


def test_of_ten_thousand_names_only_those_in_view_are_drawn(page, server):
    with Recording(server.home) as trial:
        trial.log(0, {f"unit{number}": float(number) for number in range(10_000)})
    page.set_viewport_size({"width": 390, "height": 700})
    visit(page, f"trials/{trial.id}")
    drawn(page, "unit0")
    assert page.locator(".chart").count() == 24
    assert page.locator(".js-plotly-plot").count() <= 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".chart")).to_have_count(48)
    page.get_by_label("Search series").fill("unit9876")
    assert drawn(page, "unit9876")[0]["y"] == [9876]
