"""The pages of a trial and of an experiment, in a browser."""

import re
import time
from pathlib import Path

from browser_support import visit
from curve_support import Recording
from playwright.sync_api import expect
from web_support import HTML, SECRET

from undeterred import client
from undeterred.journal import records
from undeterred.tracking import media

expect.set_options(timeout=60_000)


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()
    page.wait_for_selector("[aria-busy]", state="detached")
    assert page.locator("main b, main img[src=x]").count() == 0
    return page.get_by_role("tabpanel")


def downloaded(page, label):
    with page.expect_download() as download:
        page.get_by_label(f"Download {label}", exact=True).click()
    return Path(download.value.path()).read_text()


def test_a_run_shows_everything_that_it_recorded_as_text(page):
    visit(page, "experiments/2?tab=parameters")  # With one trial, it has that trial's tabs.
    expect(page.locator("h1")).to_have_text(f"run {HTML}")
    expect(page.locator(".key-values")).to_contain_text("Last validation accuracy0.8")
    expect(page.get_by_role("tabpanel")).to_contain_text(f"note{HTML}optimizer.namesgd")

    panel = open_tab(page, "Media")
    expect(panel.locator("td").last).to_have_text(HTML)
    expect(panel.locator(".confusion_matrix .xtick").last).to_have_text(HTML)
    expect(panel.locator(".histogram .point")).to_have_count(64)
    expect(panel.locator(".figure .point")).to_have_count(2)
    newest = panel.locator("img").get_attribute("src")
    page.get_by_label("Step of samples").press("ArrowLeft")
    expect(panel.locator("img")).not_to_have_attribute("src", newest)
    expect(panel.locator("img")).to_have_js_property("naturalWidth", 8)
    assert "image.samples=100" in page.url

    expect(open_tab(page, "Logs")).to_contain_text(f"warm-up done {HTML}")
    open_tab(page, "Files")
    assert '"a"' in downloaded(page, "vocab")
    expect(open_tab(page, "Splits")).to_contain_text("train and validation share 1 sample.")
    assert downloaded(page, "validation") == "split,id\nvalidation,3\nvalidation,4\n"
    expect(open_tab(page, "Environment")).to_contain_text(re.compile(r"train\.py.*numpy"))
    expect(open_tab(page, "Timeline")).to_contain_text(re.compile("Attempt 1.*completed.*Starting"))


def test_a_search_is_ranked_brushed_and_leads_to_its_trials(page, server):
    best = server.get("experiments/1")["best_trial"]
    assert best["hparams"]["metrics_base"] == 0.5
    visit(page, "experiments/1")
    expect(page.locator("tbody tr").first).to_contain_text(
        re.compile(f"Trial {best['id']}.*0.0625")
    )
    expect(page.locator(".chart h3")).to_contain_text("validation_error")
    config = open_tab(page, "Config").inner_text()
    assert "API_TOKEN" in config and SECRET not in config
    expect(open_tab(page, "Code")).to_contain_text("print('<b>part of the snapshot</b>')")

    panel = open_tab(page, "Hyperparameters")
    kept = panel.locator(".parallel a:not(.dimmed)")
    expect(kept).to_have_count(6)
    expect(panel.locator(".scatter .point")).to_have_count(12)
    axis = panel.locator('[data-axis="metrics_base"]').bounding_box()
    page.mouse.move(axis["x"] + 14, axis["y"] + 2)
    page.mouse.down()
    page.mouse.move(axis["x"] + 14, axis["y"] + axis["height"] * 0.7)
    page.mouse.up()
    expect(kept).to_have_count(4)
    panel.locator('[data-axis="note"]').press("ArrowDown")
    expect(panel.locator(".selection")).to_contain_text("2 of 6 trials")
    page.reload()
    expect(kept).to_have_count(2)
    href = kept.first.get_attribute("href")
    middle = """line => {
        const point = line.getPointAtLength(line.getTotalLength() * 0.2);
        const { x, y } = point.matrixTransform(line.getScreenCTM());
        return [x, y];
    }"""
    page.mouse.click(*kept.first.locator(".reach").evaluate(middle))
    page.wait_for_url(f"**/{href}")
    expect(open_tab(page, "Files").locator(".bundle").first).to_contain_text("Step 40latestbest")


def test_a_long_log_is_followed_paged_and_searched(page, server):
    with Recording(server.home) as trial:

        def say(*texts, rank=0, stream="stdout"):
            trial.link.append(records.LogLines(time.time(), rank, stream, list(texts)))

        say(*(f"line {number}" for number in range(1200)))
        visit(page, f"trials/{trial.id}?tab=logs")
        lines = page.locator(".log .text")
        expect(lines.first).to_have_text("line 700")
        say("10%\r\x1b[1;31mred\x1b[0m \x1b]0;title\x07\x1b[2Kplain", rank=1, stream="stderr")
        expect(lines.last).to_have_text("red plain")
        expect(lines.last).to_be_in_viewport()
        expect(page.locator(".log .red.bold")).to_have_text("red")

        page.get_by_role("button", name="Earlier lines").click()
        expect(lines.first).to_have_text("line 200")
        say("the last word")
        page.get_by_role("button", name="Later lines").wait_for()
        expect(page.get_by_text("line 700")).to_be_in_viewport()
    expect(page.locator(".badge")).to_have_text("Completed")

    page.get_by_label("Search the log").fill("LINE 33")
    expect(page.locator(".log mark")).to_have_count(11)
    page.locator(".log button.time").first.click()
    expect(page.locator(".log .chosen + div .text")).to_have_text("line 34")
    page.get_by_label("Stream").select_option("stderr")
    expect(lines).to_have_text(["red plain"])
    page.get_by_label("Rank").fill("0")
    expect(page.get_by_text("No line matches")).to_be_visible()


def test_a_figure_neither_fetches_nor_links_nor_needs_webgl(page, server):
    address = f"{server.url}/from-a-figure"
    figure = {
        "data": [
            {"type": "scattergl", "x": [1, 2, 3], "y": [1, 2, 3]},
            {"type": "scatter3d", "x": [1], "y": [1], "z": [1]},
        ],
        "layout": {
            "title": {"text": f'<a href="{address}">link</a>'},
            "images": [{"source": address, "sizex": 1, "sizey": 1}],
            "template": {"layout": {"images": [{"name": "n", "source": address, "sizex": 1}]}},
        },
    }
    with Recording(server.home) as trial:
        kind, data = media.figure(figure)
        trial.link.append(records.Media(kind, "figure", "all", 1, time.time(), data))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    visit(page, f"trials/{trial.id}?tab=media")
    expect(page.locator("figure .point")).to_have_count(3)
    expect(page.locator("figure .gtitle")).to_have_text(figure["layout"]["title"]["text"])
    expect(page.locator("figure > p")).to_contain_text("scatter3d traces, background pictures")
    assert page.locator("figure a, figure canvas").count() == 0
    assert address not in requests


def test_a_tab_that_is_opened_while_the_server_is_away_appears_on_its_return(page):
    page.clock.install()
    visit(page, "trials/7?tab=parameters")
    page.context.set_offline(True)
    expect(open_tab(page, "Logs")).to_contain_text("Waiting for the server")
    page.context.set_offline(False)
    page.clock.run_for(2000)
    expect(page.get_by_role("tabpanel")).to_contain_text("warm-up done")
    page.complaints = [text for text in page.complaints if "INTERNET_DISCONNECTED" not in text]


def test_a_search_is_watched_from_before_its_first_trial(page, server, served_store, project):
    grid = {"metrics_base": {"type": "categorical", "vals": [0.5, 0.9]}}
    config = project.config(hyperparameters=grid, searcher={"name": "grid"})
    experiment = client.create_experiment(str(config), project.folder, paused=True)
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, f"experiments/{experiment.id}")
    expect(page.get_by_text("No trial has started")).to_be_visible()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".subject .badge")).to_have_text("Completed")
    expect(page.locator(".key-values")).to_contain_text("Trials2")
    expect(page.locator(".legend button")).to_have_count(2)
    expect(page.locator("tbody tr")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
