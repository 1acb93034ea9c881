"""A trial's resumes and attempts, and a search's ties, in a browser."""

import time

import pytest
from browser_support import visit
from playwright.sync_api import expect
from ranking_support import RANKING, record_ties
from web_support import HTML

from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.journal import records
from undeterred.journal.files import Journal

pytestmark = pytest.mark.usefixtures("served_store")
expect.set_options(timeout=60_000)


def test_a_trial_shows_its_resumes_and_each_attempts_environment(page):
    store, config = Store(), {"name": "resumed", "searcher": {"name": "single", "metric": "m"}}
    experiment_id = store.catalog.create_experiment(
        config, written_config=config, snapshot=None, storage="checkpoints"
    )
    trial_id = store.catalog.add_trial(experiment_id, 0, {}, 1)
    for version, value in (("1.0", 0.5), ("1.0", 0.5), (HTML, 0.5000001)):
        attempt = store.attempts.start(trial_id)
        journal = Journal(store.home.journals, attempt.uuid)
        journal.append(records.Packages({"foo": version}))
        journal.append(records.Provenance({"machine": {"host": f"n{attempt.number}", "gpus": []}}))
        journal.append(records.Report("training", 3, time.time(), {HTML: value}))
        journal.close()
        store.attempts.end(attempt, records.Outcome.FAILED, State.ERROR, error="Out of memory")

    visit(page, f"trials/{trial_id}?tab=environment")
    expect(page.locator(".key-values")).to_contain_text("Resumes1 exact, 1 differs")
    warnings = page.locator("header [role=alert]")
    expect(warnings).to_contain_text(f"step 3, where training.{HTML} was 0.5 and is now 0.5000001")
    expect(warnings).to_contain_text(f"Attempt 3 had foo 1.0 → {HTML}.")
    expect(page.locator("tbody tr").nth(1)).to_contain_text("exact in 1 repeated point")
    expect(page.locator("ul.packages")).to_have_text("foo1.0")
    page.get_by_label("Environment of").select_option("3")
    expect(page.locator("ul.packages")).to_have_text(f"foo{HTML}")
    page.reload()
    expect(page.get_by_role("tabpanel")).to_contain_text("Hostn3")
    assert page.locator("main b, main img[src=x]").count() == 0


def test_the_pages_of_tied_trials_agree_on_the_best(page):
    experiment_id, ids = record_ties(smaller_is_better=False)
    ranked = [f"Trial {ids[place]}" for place, _ in RANKING]

    visit(page, f"experiments/{experiment_id}")
    expect(page.locator(".key-values")).to_contain_text(f"Best trial{ranked[0]}")
    expect(page.locator("tbody a.name")).to_have_text(ranked)
    visit(page, f"trials/{ids[1]}?tab=files")
    best = page.locator("summary", has=page.locator(".tag", has_text="best"))
    expect(best.locator("strong")).to_have_text(["Step 2"])
