import statistics
import time

import pytest
from browser_support import visit
from curve_support import Recording
from playwright.sync_api import expect
from web_support import HTML, SECRET

from undeterred.journal import records
from undeterred.journal.records import Split
from undeterred.storage import snapshot
from undeterred.system.home import Home

SOON = {"timeout": 60_000}


def lines(page, count):
    """The first chart's lines by key, without what is drawn behind them, once it has `count`."""
    script = """(count) => {
        const traces = document.querySelector(".plot")?.data ?? [];
        const lines = traces.filter((trace) => trace.meta?.line && !trace.opacity);
        return lines.length === count && Object.fromEntries(lines.map((l) => [l.meta.line, l]));
    }"""
    return page.wait_for_function(script, arg=count).json_value()


def test_trials_are_added_and_removed_and_keep_their_colours(page):
    visit(page, "compare?trial=999999&trial=x&series=validation")
    expect(page.get_by_text("There is no trial 999999, x.")).to_be_visible()
    expect(page.get_by_text("Choose trials to compare")).to_be_visible()
    picker = page.get_by_label("Add trials")
    picker.fill("experiment_id == 1 and id < 3")
    page.get_by_role("button", name="Add all 2").click()
    picker.fill("3, 5")
    picker.press("Enter")
    before = {key: line["line"]["color"] for key, line in lines(page, 4).items()}
    assert len(set(before.values())) == 4
    page.get_by_label("Remove trial 1", exact=True).click()
    del before["1"]
    assert {key: line["line"]["color"] for key, line in lines(page, 3).items()} == before

    picker.fill(f"run {HTML}")
    expect(page.locator(".picker-results button")).to_have_count(1, **SOON)
    picker.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".chip a").last).to_have_text(f"#7 run {HTML}")
    assert page.url.endswith("trial=2&trial=3&trial=5&trial=7")
    page.get_by_role("tab", name="Config").click()
    expect(page.get_by_role("row", name="note").first).to_contain_text(HTML, **SOON)
    assert "API_TOKEN" in page.content()
    assert SECRET not in page.content()


def test_a_group_is_averaged_over_the_trials_that_reach_each_step(page, server):
    ids = []
    for rate, steps, values in [
        (0.1, [0, 10, 20], [0.0, 10, 20]),
        (0.1, [5, 10], [9.0, 2]),
        (0.100001, [0, 20], [7.0, 7]),
    ]:
        with Recording(server.home, hparams={"rate": rate}) as trial:
            trial.series("loss", values, steps)
        ids.append(f"trial={trial.id}")
    visit(page, f"compare?{'&'.join(ids)}")
    page.get_by_label("Group by").select_option("hparams.rate")
    found = lines(page, 2)
    assert (found["rate = 0.1"]["x"], found["rate = 0.1"]["y"]) == ([0, 5, 10, 20], [0, 7, 6, 20])
    assert found["rate = 0.100001"]["y"] == [7, 7]
    band = page.locator(".plot").evaluate("(plot) => plot.data.find((trace) => trace.fill).y")
    upper = [0, 7 + statistics.stdev([5, 9]), 6 + statistics.stdev([10, 2]), 20]
    assert band[:4] == pytest.approx(upper)


def test_differences_in_code_packages_and_splits(page, server, tmp_path):
    ids, code = [], tmp_path / "code"
    code.mkdir()
    for version, validation in [("1.26", [3]), ("2.1", [0])]:
        (code / "model.py").write_text(f"import numpy\nprint({HTML!r}, {version})\n")
        saved = snapshot.save(Home(server.home), snapshot.list_code(code))
        with Recording(server.home, snapshot=saved) as trial:
            trial.link.append(records.Packages({"numpy": version, "torch": "2"}))
            trial.splits(
                train=Split(sorted({0, 1, 2, 3} - {*validation})), validation=Split(validation)
            )
        ids.append(trial.id)
    with Recording(server.home) as script:
        script.link.append(records.Provenance({"git": {"commit": "abc123", "diff": f"+{HTML}\n"}}))
    visit(page, f"compare?trial={ids[0]}&trial={ids[1]}&trial={script.id}&tab=code")
    expect(page.locator(".file-change .added")).to_have_text(f"+print({HTML!r}, 2.1)", **SOON)
    page.get_by_role("combobox").last.select_option(str(script.id))
    expect(page.locator(".revisions .added")).to_have_text(f"+{HTML}", **SOON)

    page.get_by_role("tab", name="Packages").click()
    expect(page.locator("tbody tr > *")).to_have_text(["numpy", "1.26", "2.1"], **SOON)
    expect(page.get_by_text(f"None were recorded for #{script.id} recorded.")).to_be_visible()
    page.get_by_role("tab", name="Splits").click()
    leak = f"Trial {ids[1]} trained on 1 of the 1 samples in trial {ids[0]}'s validation split."
    expect(page.get_by_role("alert")).to_contain_text(leak, **SOON)
    expect(page.get_by_role("region", name="train")).to_contain_text("2 (66%)")


def test_a_patch_that_is_not_exact_says_so(page, server):
    git = {"commit": "abc123", "diff": "+x\n", "untracked": [], "diff_masked": True}
    ids = []
    for _ in range(2):
        with Recording(server.home) as script:
            script.link.append(records.Provenance({"git": git | {"diff_left_out": {HTML: "why"}}}))
        ids.append(script.id)
    visit(page, f"trials/{ids[0]}?tab=environment")
    expect(page.get_by_text("Secrets are masked")).to_be_visible(**SOON)
    expect(page.get_by_text(f"{HTML} (why)")).to_be_visible()
    visit(page, f"compare?trial={ids[0]}&trial={ids[1]}&tab=code")
    expect(page.get_by_text("may differ in what was masked or left out")).to_be_visible(**SOON)


def test_a_ranking_warns_that_its_trials_were_scored_on_different_samples(page, server):
    config, name, ids = {"searcher": {"metric": "loss"}}, f"validation {HTML}", []
    for samples in ([0, 1], [1, 2]):
        with Recording(server.home, config=config, external_experiment_id="unfair") as trial:
            trial.splits(**{name: Split(samples)})
            trial.link.append(records.Report("validation", 1, time.time(), {"loss": 0.5}))
        ids.append(trial.id)
    visit(page, f"experiments/{server.get(f'trials/{trial.id}')['experiment_id']}")
    warning = f"Warning: Trials {ids[0]} and {ids[1]} were scored on different samples"
    expect(page.get_by_role("alert")).to_contain_text(f"{warning}: their {name} splits", **SOON)
    expect(page.get_by_role("alert")).to_be_in_viewport()
