"""The lists of experiments and trials, the models and the slots, in a browser."""

import csv
import os
import signal

from browser_support import logged_in, visit
from playwright.sync_api import expect
from server_support import Server
from web_support import BASES, HTML, SECRET

import undeterred
from undeterred import client
from undeterred.catalog.store import Store

expect.set_options(timeout=60_000)


def column(page, field):
    heading = f'//th[button/@title="Sort by {field}"]'
    return page.locator(
        f"//td[{heading} and position() = count({heading}/preceding-sibling::*) + 1]"
    )


def filter_by(page, text):
    page.get_by_label("Filter", exact=True).fill(text)
    page.keyboard.press("Enter")


def forgive_refusal(page):
    assert "400" in page.complaints.pop()


def test_trials_are_filtered_sorted_and_compared_and_the_url_remembers(page):
    visit(page, "trials")
    page.get_by_label("Project").select_option(label="tuning")
    expect(page.get_by_text("6 trials")).to_be_visible()
    expect(column(page, "name").first).to_have_text(f"search {HTML}grid{HTML}")

    filter_by(page, "hparams.metrics_base <")
    expect(page.get_by_role("alert")).to_contain_text("at character 23")
    forgive_refusal(page)
    filter_by(page, "hparams.metrics_base < 0.8")
    expect(page.get_by_text("4 trials")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()

    page.get_by_title("Sort by hparams.metrics_base").focus()
    for order in (BASES[:2], BASES[1::-1]):
        page.keyboard.press("Enter")
        expected = [str(base) for base in order for _ in range(2)]
        expect(column(page, "hparams.metrics_base")).to_have_text(expected)

    page.get_by_role("button", name="Columns").click()
    page.get_by_role("button", name="max(validation.validation_error)").click()
    expect(column(page, "max(validation.validation_error)")).to_have_count(4)
    page.keyboard.press("Escape")
    boxes = page.locator("tbody .tick input")
    boxes.first.click()
    boxes.nth(2).click(modifiers=["Shift"])

    visit(page, page.url)
    expect(column(page, "max(validation.validation_error)")).to_have_text(expected)
    ticked = "&".join(f"trial={n}" for n in column(page, "id").all_inner_texts()[:3])
    compare = page.get_by_role("link", name="Compare 3")
    expect(compare).to_have_attribute("href", f"compare?{ticked}")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    with download.value.path().open() as file:
        notes = sorted(row["hparams.note"] for row in csv.DictReader(file))
    assert notes == ["'=1+1", "'=1+1", HTML, HTML]

    filter_by(page, "nothing-has-this-name")
    page.get_by_role("button", name="Clear the filters").click()
    expect(page.get_by_label("Project")).to_have_value("")
    expect(page.get_by_role("link", name=f"run {HTML}")).to_be_visible()


def test_an_empty_store_under_a_prefix_says_how_to_start_and_then_fills_live(browser, home):
    narrow = {"viewport": {"width": 390, "height": 800}}
    with (
        Server(home, "--public-url", "http://127.0.0.1/a/b") as server,
        logged_in(browser, f"{server.url}/a/b/login?token={server.token}", **narrow) as page,
    ):
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        visit(page, "./")
        expect(page.get_by_text("undeterred.init(")).to_be_visible()
        catalog = Store().catalog
        for number in range(51):
            catalog.create_experiment({"name": f"run {number}"})
        with undeterred.init(name="live", capture=False) as run:
            run.log({"loss": 0.5})
            page.wait_for_selector("td:has-text('0.5')")
            box = page.get_by_label("Tick 52")
            box.check()
            run.log({"loss": 0.25})
            expect(column(page, "training.loss").first).to_have_text("0.25")
            expect(box).to_be_checked()
            expect(box).to_be_focused()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.get_by_role("button", name="Next").click()
        expect(column(page, "name")).to_have_text(["run 1", "run 0"])
        visit(page, "./?page=9")
        expect(column(page, "name")).to_have_text(["run 1", "run 0"])
        assert [url for url in requests if not url.startswith(f"{server.url}/a/b/")] == []


def test_a_clone_is_edited_started_paused_resumed_and_killed(page, server, served_store):
    visit(page, "experiments/1")
    page.get_by_role("button", name="Clone").click()
    editor = page.get_by_role("textbox", name="Config")
    draft = editor.input_value()
    assert SECRET not in draft

    editor.fill(draft.replace("max_restarts: 0", "max_restarts: many"))
    page.keyboard.press("Control+Enter")
    line = draft.splitlines().index("max_restarts: 0") + 1
    page.get_by_role("button", name=f"Line {line}").click()
    assert page.evaluate("getSelection().toString()") == "max_restarts: many"
    forgive_refusal(page)

    slow = draft.replace("hyperparameters:\n", "hyperparameters:\n  training_batch_seconds: 0.1\n")
    editor.fill(slow.replace("batches: 40", "batches: 4000").replace("tuning", "clones"))
    page.get_by_role("button", name="Start the clone").click()
    page.wait_for_url(lambda url: not url.endswith("experiments/1"))
    address = page.url
    clone = client.get_experiment(int(address.rpartition("/")[2]))
    try:
        visit(page, "slots")
        slots = page.get_by_role("table", name="Slots")
        expect(slots.get_by_role("link", name=f"search {HTML}").first).to_be_visible()

        visit(page, address)
        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_role("button", name="Resume")).to_be_focused()
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Pause").wait_for()

        # As when the machine goes down: a server that starts would take it up again.
        os.kill(Store().catalog.experiment(clone.id).supervisor.pid, signal.SIGKILL)
        page.get_by_role("button", name="Resume").wait_for()
        assert Store().catalog.interrupted_while_served() == [clone.id]
        visit(page, f"trials/{clone.list_trials()[0].id}?tab=parameters")
        page.get_by_role("button", name="Kill").click()
        page.get_by_role("button", name="Kill trial").click()
        expect(page.locator(".subject .badge")).to_have_text("Canceled")
        expect(page.get_by_role("button", name="Kill")).to_have_count(0)
        page.go_back()
        page.get_by_role("button", name="Resume").click()

        page.get_by_role("button", name="Kill").click()
        page.get_by_role("button", name="Keep it").click()
        clone.reload()
        assert clone.state is client.ExperimentState.RUNNING
        page.get_by_role("button", name="Kill").click()
        page.get_by_role("button", name="Kill experiment").click()
        expect(page.get_by_role("group", name="Steering").get_by_role("button")).to_have_text(
            ["Clone"]
        )
        clone.reload()
        assert clone.state is client.ExperimentState.CANCELED
    finally:
        clone.kill()


def test_a_model_is_created_and_given_a_version(page, viewer_page, served_store):
    checkpoint = client.get_experiment(1).top_checkpoint()
    visit(page, "models")
    page.get_by_role("button", name="New model").click()
    page.get_by_label("Name", exact=True).fill(HTML)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Register a checkpoint").click()
    page.get_by_label("Checkpoint UUID").fill(f" {checkpoint.uuid} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(HTML)
    expect(page.locator("tbody tr")).to_contain_text(str(BASES[0] ** 4))
    expect(page.get_by_role("link", name=f"search {HTML}")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download version 1").click()
    assert download.value.path().stat().st_size > 0

    for path in ("models", page.url):
        visit(viewer_page, path)
        expect(viewer_page.locator("main")).to_contain_text(HTML)
        expect(viewer_page.locator("main button")).to_have_count(0)
    visit(viewer_page, "experiments/1")
    expect(viewer_page.get_by_role("button", name="Clone")).to_have_count(0)
