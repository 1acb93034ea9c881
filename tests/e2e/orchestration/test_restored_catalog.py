"""A catalog that is restored gives numbers out again, and their folders stay with the old runs."""

import json

from support import printed, undeterred

import undeterred as library
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.journal.records import Outcome
from undeterred.orchestration import continuing
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise


def test_new_runs_get_empty_folders_and_doctor_names_the_old_ones(project, home):
    old = ["trials/1/work/s.py", "trials/2/model_dir/weights", "experiments/1/code/searcher.py"]
    for name in old:
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text("print('old')")

    project.write("s.py", "print('new')")
    assert "trials/1.displaced-1" in project.run(entrypoint="python3 s.py").stderr
    with library.init() as run:
        run.log({"loss": 1})
    assert printed(1) == ["new"]
    assert not any((home / name).exists() for name in old[1:])
    moved = [
        name.replace("/1/", "/1.displaced-1/").replace("/2/", "/2.displaced-1/") for name in old
    ]
    assert {(home / name).read_text() for name in moved} == {"print('old')"}

    report = json.loads(undeterred("doctor", "--repair", "--json").stdout)
    assert sum("restored or replaced" in one["message"] for one in report["findings"]) == 3
    assert {(home / "lost+found" / name).read_text() for name in moved} == {"print('old')"}


def test_a_trial_does_not_obey_the_pause_of_an_attempt_that_the_catalog_forgot(project, home):
    project.run()
    stale = home / "trials/1/attempts/2"
    stale.mkdir()
    (stale / "preempt").touch()
    store = Store()
    continuing.reopen(store, 1, overrides=["searcher.max_length.batches=300"], warn=print)
    supervise(store, 1, Observer())

    assert (store.catalog.trial(1).state, store.catalog.trial(1).steps_completed) == (
        State.COMPLETED,
        300,
    )
    assert store.attempts.of_trial(1)[-1].outcome is Outcome.COMPLETED
    assert (home / "trials/1/attempts/2.displaced-1/preempt").exists()
