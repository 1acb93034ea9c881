"""Managed trials whose checkpoints are on a real S3 server."""

import gzip
import itertools
import random

import pytest
import zstandard
from services.s3 import ACCESS_KEY, SECRET_KEY, VARIABLES
from support import printed, undeterred, wait_until

from undeterred import client
from undeterred.catalog.store import Store

pytestmark = pytest.mark.cluster

# A seeded walk, which ends in the same place only if each attempt takes up the state exactly.
WALK = """
import os, pathlib, pickle, random, time
from undeterred import core, get_cluster_info

info, gate = get_cluster_info(), pathlib.Path(os.environ["GATE"])
with core.init() as context:
    done, position, generator = 0, 0.0, random.Random(5)
    if info.latest_checkpoint:
        with context.checkpoint.restore_path(info.latest_checkpoint) as folder:
            done, position, generator = pickle.loads((folder / "state").read_bytes())
    for step in range(done + 1, 9):
        position += generator.random()
        context.train.report_training_metrics(step, {"position": position})
        if step == 3:
            gate.with_suffix(".reached").touch()
            while not gate.exists():
                time.sleep(0.02)
        if step % 2 == 0:
            with context.checkpoint.store_path({"steps_completed": step}) as (folder, _):
                (folder / "state").write_bytes(pickle.dumps((step, position, generator)))
                if step == 6 and not info.latest_checkpoint:
                    os.kill(os.getpid(), 9)
"""


def uuids_in(s3):
    return {name.partition("/")[0] for name in s3.objects(s3.prefix)}


def test_a_trial_rides_out_an_outage_and_a_kill_and_loses_nothing(
    s3, project, home, tmp_path, monkeypatch
):
    for name, value in {**VARIABLES, "GATE": str(tmp_path / "gate")}.items():
        monkeypatch.setenv(name, value)
    project.write("walk.py", WALK)
    storage = s3.setting | {"save_trial_latest": 2, "save_trial_best": 0}
    running = project.start(entrypoint="python walk.py", checkpoint_storage=storage, max_restarts=1)
    wait_until(lambda: (tmp_path / "gate.reached").exists() or running.poll() is not None)
    s3.stop()
    (tmp_path / "gate").touch()
    wait_until(lambda: "Trying for up to 600 s" in "".join(client.get_trial(1).iter_logs()))
    assert [one.step for one in Store().checkpoints.of_trial(1)] == [2]
    s3.start()
    assert running.wait(timeout=150) == 0, running.stdout.read()

    generator = random.Random(5)
    walk = list(itertools.accumulate(generator.random() for _ in range(8)))
    reports = client.get_trial(1).iter_metrics("training")
    assert [report.metrics["position"] for report in reports] == walk
    assert [attempt.resumed_step for attempt in Store().attempts.of_trial(1)][1:] == [4]
    kept = Store().checkpoints.of_trial(1)
    assert [one.step for one in kept] == [6, 8]
    assert uuids_in(s3) == {one.uuid for one in kept}
    assert not list(home.rglob("staging"))


def test_keys_in_a_config_serve_a_run_a_resume_and_a_warm_start_unseen(s3, project, home, tmp_path):
    s3.setting |= {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    project.write("const.yaml", f"checkpoint_storage: {s3.setting}")
    refused = project.run(checkpoint_storage=s3.setting | {"bucket": "nowhere"}, check=False)
    assert refused.returncode == 1
    assert refused.stderr.splitlines()[-1].endswith(f"There is no bucket 'nowhere' at {s3.url}.")
    assert client.list_experiments() == []

    project.run(
        checkpoint_storage=s3.setting | {"save_trial_latest": 1},
        scheduling_unit=25,
        min_checkpoint_period={"batches": 25},
        hyperparameters={"fail_at_step": 3, "fail_by_kill": True},
        max_restarts=1,
    )
    (last,) = Store().checkpoints.of_trial(1)
    assert last.validation["validation_error"] == 0.9**4
    assert uuids_in(s3) == {last.uuid}

    undeterred("experiment", "continue", 1, "-f", "--config", "searcher.max_length.batches=125")
    (project.folder / "const.yaml").unlink()
    project.run(searcher={"source_trial_id": 1})
    (warm,) = Store().checkpoints.of_trial(2)
    assert warm.validation["validation_error"] == 0.9**6

    client.export_experiments(1, tmp_path / "archive")
    packed = (tmp_path / "archive").read_bytes().partition(b"\n")[2]
    held = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    held |= {path: gzip.decompress(held[path]) for path in home.glob("snapshots/*.gz")}
    held["archive"] = zstandard.ZstdDecompressor().decompressobj().decompress(packed)
    kept = [
        path
        for path, content in held.items()
        if SECRET_KEY.encode() in content or ACCESS_KEY.encode() in content
    ]
    # One file has the bucket's keys, and one the original of const.yaml.
    assert sorted(path.parent for path in kept) == [home / "buckets", home / "secrets"]
    assert {path.stat().st_mode & 0o777 for path in kept} == {0o600}


def test_keys_in_a_config_reach_rays_nodes_and_stay_out_of_the_log(s3, project, ray_cluster):
    project.write(
        "model.py",
        """
        import json, os
        from undeterred.harness.noop import NoOpTrial
        print(json.dumps({name: key for name, key in os.environ.items() if "BUCKET" in name}))
        """,
    )
    ran = project.run(
        *("--executor", "ray"),
        entrypoint="model:NoOpTrial",
        checkpoint_storage=s3.setting | {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY},
    )
    (saved,) = Store().checkpoints.of_trial(1)
    assert uuids_in(s3) == {saved.uuid}
    assert [line.count("********") for line in printed(1)] == [2]
    assert SECRET_KEY not in ran.stdout + ran.stderr
