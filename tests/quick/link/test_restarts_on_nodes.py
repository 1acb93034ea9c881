"""A node's trial gets the same order of writes, and the same answers after a restart."""

import contextlib

import pytest
from node_support import arrive, changed

from undeterred.journal import records
from undeterred.link.base import open_link
from undeterred.link.file_rpc import FileRpcServer
from undeterred.link.http import nodes
from undeterred.tracking import Run


@pytest.mark.parametrize("shares_the_disk", [False, True])
def test_ranks_write_in_turn_and_the_next_attempt_goes_back(site, tmp_path, shares_the_disk):
    trial = site.new_trial()

    @contextlib.contextmanager
    def attempt():
        _, spec = site.start(trial)
        if shares_the_disk:
            with contextlib.closing(FileRpcServer(site.store.home, spec.experiment_id)):
                yield changed(spec, server=None, token=None)
        else:
            yield (spec := arrive(spec, tmp_path / "node"))
            nodes.depart(spec)

    with attempt() as spec:
        links = [open_link(spec) for _ in range(3)]
        for step in range(30):
            link = links[step % 3]
            Run(trial, link).log({"m": step}, step=step)
            if step % 10 == 9:
                link.append(records.Report("validation", step, 0.0, {"loss": -step}))
            if step == 19:
                links[0].commit_checkpoint(links[0].begin_checkpoint(), 2, 0.0, {})
        for link in links:
            link.close()
    with attempt() as spec:
        link = open_link(spec)
        assert link.earlier_steps()().groups == {"training": 20}
        assert (link.experiment_best(), link.best_without_repeats()) == (-29, -19)
    assert site.store.results.series(trial, "training", "m").step.tolist() == [*range(30)]
