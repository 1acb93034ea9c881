"""Every transport carries a request to the same handler, and brings back the same reply."""

import contextlib
import subprocess
import sys
import typing

import pytest
from node_support import arrive, changed

from undeterred import errors
from undeterred.journal import records
from undeterred.link import handler, requests
from undeterred.link.base import open_link
from undeterred.link.file_rpc import FileRpcServer
from undeterred.link.http import nodes


@pytest.fixture(params=["direct", "files", "http"])
def spec(request, site, tmp_path):
    _, spec = site.start(is_judged=True)
    if request.param == "direct":
        yield changed(spec, server=None, token=None, placement=None)
    elif request.param == "files":
        with contextlib.closing(FileRpcServer(site.store.home, spec.experiment_id)):
            yield changed(spec, server=None, token=None)
    else:
        yield (spec := arrive(spec, tmp_path / "node"))
        nodes.depart(spec)


def test_every_request_has_a_handler():
    assert set(typing.get_args(requests.any_request())) == handler._handlers.keys()


def test_replies_take_account_of_all_that_was_written(spec):
    splits = {"train": records.Split([1, 2])}
    with contextlib.closing(open_link(spec)) as link:
        link.report(records.Report(records.VALIDATION, 7, 1.0, {"loss": 0.25}))
        link.append(records.Metadata({"seed": 2**70}, replace=True))
        link.append(records.Splits(splits, automatic=True))
        folder = link.begin_checkpoint()
        link.commit_checkpoint(folder, 7, 1.0, {})
        assert link.experiment_best() == link.best_without_repeats() == 0.25
        assert link.metadata() == {"seed": 2**70}
        assert link.last_steps() == {records.VALIDATION: 7}
        assert link.automatic_splits(spec.trial_id) == splits
        assert link.checkpoint(folder.name).step == 7
        link.delete_checkpoint(folder.name)
        with pytest.raises(errors.CheckpointNotFound):
            link.checkpoint(folder.name)


def test_the_supervisors_decision_comes_back_in_the_reply(site, spec):
    with contextlib.closing(open_link(spec)) as link:
        link.report(records.Report(records.VALIDATION, 1, 1.0, {"loss": 0.5}))
        assert not link.preemption_requested()
        (site.store.home.attempt(spec.trial_id, spec.number) / "preempt").touch()
        link.report(records.Report(records.VALIDATION, 2, 2.0, {"loss": 0.5}))
        assert link.preemption_requested()
        assert link.preemption_requested()


def test_asking_whether_to_stop_does_not_import_the_catalog(site):
    _, spec = site.start(is_judged=True)
    script = """
import sys
from undeterred.journal.records import Report
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import open_link

link = open_link(AttemptSpec.load(sys.argv[1]))
link.report(Report("validation", 1, 1.0, {"loss": 0.5}))
print(link.preemption_requested(), "sqlalchemy" in sys.modules)
"""
    path = site.store.home.attempt_spec(spec.trial_id, spec.number)
    assert subprocess.check_output([sys.executable, "-c", script, path]) == b"False False\n"
