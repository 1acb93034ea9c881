"""A managed trial on nodes that share no disk with the store, or with each other."""

import contextlib
import gzip
import os
import random
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from node_support import arrive, changed, free_port, run_on_node
from support import wait_until

from undeterred import errors
from undeterred.catalog.rows import State
from undeterred.journal import records
from undeterred.journal.records import Outcome
from undeterred.journal.spec import Placement
from undeterred.link.base import open_link
from undeterred.link.http import connection, nodes
from undeterred.link.supervisor_socket import SupervisorSocket
from undeterred.storage import snapshot
from undeterred.system.home import Home


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def validation(step, loss):
    return records.Report(records.VALIDATION, step, 1.0, {"loss": loss})


TRAINING = """
    import os, pathlib, signal
    import model
    from undeterred import core

    with core.init() as context:
        step = 0
        if latest := context.info.latest_checkpoint:
            with context.checkpoint.restore_path(latest) as folder:
                step = int((folder / "state" / "step").read_text())
            assert context.checkpoint.get_metadata(latest) == {"steps_completed": step}
            assert context.train.get_metadata() == {"began": 0}
            assert context.train.get_experiment_best_validation() == 1 / step
        context.train.set_metadata({"began": step})
        for step in range(step + 1, step + 4):
            context.train.report_validation_metrics(step, {"loss": 1 / step})
            with context.checkpoint.store_path({"steps_completed": step}) as (folder, _):
                (folder / "state").mkdir()
                (folder / "state" / "step").write_text(str(step))
        pathlib.Path(f"after-{step}.txt").write_text(str(model.WIDTH))
        context.run.log_artifact(f"after {step}", pathlib.Path(f"after-{step}.txt"))
        model_dir = context._attempt.link.trial_folder() / "model_dir"
        model_dir.mkdir(exist_ok=True)
        with (model_dir / "history").open("a") as history:
            print(step, file=history)
        if not latest:
            context.train.report_training_metrics(4, {"last words": 1})
            with context.checkpoint.store_path({"steps_completed": 4}) as (folder, _):
                (folder / "half").touch()
                os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_trial_is_delivered_and_resumes_on_another_node(site, tmp_path):
    store, storage = site.store, tmp_path / "elsewhere" / "checkpoints"
    trial = site.new_trial(str(storage))
    first, spec = site.start(trial)
    spec = arrive(spec, tmp_path / "one")
    assert run_on_node(spec, TRAINING).wait() == -signal.SIGKILL
    nodes.depart(spec)
    assert store.attempts.last_steps(trial) == {"training": 4, "validation": 3}
    assert store.attempts.of_trial(trial)[0].ended is None
    left = {name for name in contents(tmp_path / "one") if not name.endswith(".lock")}
    assert left == {f"nodes/0/snapshots/{site.code}.tar.gz"}
    store.attempts.end(first, Outcome.FAILED, State.QUEUED)

    spec = arrive(site.start(trial)[1], tmp_path / "two")
    assert run_on_node(spec, TRAINING).wait() == 0
    nodes.depart(spec)
    saved = store.checkpoints.of_trial(trial)
    assert {path.name for path in storage.iterdir()} == {row.uuid for row in saved}
    assert [Path(row.location, "state", "step").read_text() for row in saved] == [*"123456"]
    assert store.files.working(trial) == {"after-3.txt": 1, "after-6.txt": 1}
    assert contents(store.home.trial(trial) / "model_dir") == {"history": b"3\n6\n"}
    assert "model.py" in store.files.working(trial, include_code=True)
    kept = [contents(store.home.locate(row.location)) for row in store.artifacts.of_trial(trial)]
    assert kept == [{"after-3.txt": b"3"}, {"after-6.txt": b"3"}]


def test_the_agent_delivers_while_the_trial_runs(site, tmp_path):
    spec = arrive(site.start()[1], tmp_path / "node")
    link = open_link(spec)
    assert link.trial_folder() == spec.trial_folder
    link.extract_code(tmp_path / "again")
    assert contents(tmp_path / "again") == {"model.py": b"WIDTH = 3\n"}
    link.report(validation(5, 0.5))
    wait_until(lambda: site.store.attempts.last_steps(spec.trial_id) == {"validation": 5})
    nodes.depart(spec)


def test_a_judged_trial_waits_for_the_searcher_to_see_its_validation(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    with contextlib.closing(SupervisorSocket(folder / "s", lambda: None)) as room:
        _, spec = site.start(is_judged=True, supervisor_socket=room.path)
        flag = changed(spec, server=None).preemption_flag
        spec = arrive(spec, folder / "node")
        link = open_link(spec)
        assert not link.preemption_requested()  # With nobody to answer, asking would hang.
        for step, stops in ((1, False), (2, True)):
            link.report(validation(step, 1 / step))
            with ThreadPoolExecutor() as trial:
                verdict = trial.submit(link.preemption_requested)
                assert select.select([room], [], [], 60)[0]
                with room.holding() as waiting:
                    assert (waiting, verdict.done()) == ([spec.trial_id], False)
                    assert site.store.attempts.last_steps(spec.trial_id) == {"validation": step}
                    if stops:
                        flag.touch()
            assert verdict.result() is link.preemption_requested() is stops
    nodes.depart(spec)


SHARDED = """
    import pathlib, random, sys
    from undeterred import core

    rank, port = map(int, sys.argv[1:])
    ranks = core.DistributedContext(
        rank=rank, size=3, local_rank=max(rank - 1, 0), local_size=2 if rank else 1,
        cross_rank=min(rank, 1), cross_size=2, chief_ip="127.0.0.1", pub_port=port,
    )

    def write(folder):
        (folder / "shards" / "empty").mkdir(parents=True, exist_ok=True)
        (folder / "shards" / str(rank)).write_bytes(random.Random(rank).randbytes(rank * 1_500_000))
        (folder / "same").write_text("everywhere")

    with core.init(distributed=ranks) as context:
        metadata = {"steps_completed": 1, f"rank {rank}": True}
        with context.checkpoint.store_path(metadata, shard=True) as (folder, first):
            assert folder.is_relative_to(context._attempt.link.spec.home)
            write(folder)
        own = pathlib.Path(f"own-{rank}")
        write(own)
        second = context.checkpoint.upload(own, metadata, shard=True)
        with context.checkpoint.restore_path(first) as folder:
            assert (folder / "shards" / "2").read_bytes() == random.Random(2).randbytes(3_000_000)
        context.checkpoint.download(second, "downloaded")
"""


def test_ranks_on_separate_disks_save_and_read_one_sharded_checkpoint(site, tmp_path):
    _, sent = site.start()
    places = [Placement(node, ["127.0.0.1"] * 2, [1, 2], (0, 0), "secret") for node in (0, 1)]
    specs = [arrive(changed(sent, placement=place), tmp_path / "nodes") for place in places]
    port = free_port()
    ranks = [run_on_node(specs[min(rank, 1)], SHARDED, rank, port) for rank in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    expected = {f"shards/{n}": random.Random(n).randbytes(n * 1_500_000) for n in range(3)}
    expected["same"] = b"everywhere"
    saved = site.store.checkpoints.of_trial(sent.trial_id)
    assert [row.metadata.keys() - {"steps_completed"} for row in saved] == 2 * [
        {"rank 0", "rank 1", "rank 2"}
    ]
    folders = [site.store.home.locate(row.location) for row in saved]
    for folder in (*folders, *(spec.trial_folder / "work" / "downloaded" for spec in specs)):
        found = contents(folder)
        del found["metadata.json"]
        assert (found == expected, (folder / "shards" / "empty").is_dir()) == (True, True)
    for spec in specs:
        nodes.depart(spec)
    mirrored = {name.partition("/")[0] for name in site.store.files.working(sent.trial_id)}
    assert mirrored == {"own-0", "downloaded"}


def test_what_cannot_be_delivered_is_kept_for_a_week_and_left_alone_by_sync(
    site, home, monkeypatch
):
    monkeypatch.setattr(connection, "OUTAGE_SECONDS", 0.3)
    nodes.depart(arrive(site.start()[1], home))
    _, sent = site.start()
    # Its code is there already, so it needs no server.
    spec = arrive(changed(sent, server=f"http://127.0.0.1:{free_port()}"), home)
    link = open_link(spec)
    link.report(validation(1, 0.5))
    with pytest.raises(errors.ServerUnreachable):
        link.experiment_best()
    with pytest.raises(errors.UndeterredError, match=f"Cannot reach .* is in {spec.home} on"):
        nodes.depart(spec)
    assert Home.of_all_servers() == []
    nodes.depart(changed(spec, server=site.url))
    assert site.store.attempts.last_steps(spec.trial_id) == {"validation": 1}

    attempt, sent = site.start()
    spec = arrive(sent, home)
    site.store.attempts.end(attempt, Outcome.LOST, State.QUEUED)
    open_link(spec).report(validation(1, 0.5))
    with pytest.raises(errors.UndeterredError, match="not the token of an attempt that is running"):
        nodes.depart(spec)
    outbox = spec.folder.parent
    (outbox / "agent").unlink()
    for is_kept in (True, False):
        nodes.depart(arrive(site.start()[1], home))
        assert outbox.exists() is bool(list(Path(spec.home, "journals").iterdir())) is is_kept
        if is_kept:
            os.utime(outbox, (0, 0))


def test_code_that_does_not_match_its_hash_is_never_run(site, tmp_path):
    archive = snapshot.archive(site.store.home, site.code)
    whole = archive.read_bytes()
    archive.write_bytes(gzip.compress(gzip.decompress(whole).replace(b"= 3", b"= 4")))
    try:
        with pytest.raises(errors.UndeterredError, match="does not match its hash"):
            arrive(site.start()[1], tmp_path / "node")
    finally:
        archive.write_bytes(whole)
    assert list(tmp_path.glob("node/nodes/0/snapshots/*")) == []
