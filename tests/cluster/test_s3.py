"""Checkpoints and artifacts on a real S3 server, from scripts and the client."""

import hashlib
import io
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile

import msgspec
import pytest
from server_support import Server
from services.s3 import ACCESS_KEY, SECRET_KEY, VARIABLES
from support import local_store

import undeterred
from undeterred import client, core
from undeterred.catalog.results import integrity
from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.link.base import open_link
from undeterred.storage import locations, snapshot
from undeterred.storage.buckets import bucket, keys, services
from undeterred.storage.buckets.address import Address
from undeterred.system.home import Home

pytestmark = pytest.mark.cluster

KEYS = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
FILES = {"weights": b"w" * 999, "deep/a b#?*[1]+%20é.txt": b"odd", "deep/logs": b"", "deep2": b"2"}


def save(context, step=1, files=FILES):
    with context.checkpoint.store_path({"steps_completed": step}) as (folder, uuid):
        (folder / "hollow").mkdir()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    return uuid


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "metadata.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_all_that_works_on_a_folder_works_on_a_bucket(s3, home, tmp_path, monkeypatch):
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        first, second = save(context), save(context, 2)
        with context.checkpoint.restore_path(first) as folder:
            assert contents(folder) == FILES
            assert (folder / "hollow").is_dir()
    names = {*FILES, "metadata.json"}
    assert s3.objects(s3.prefix) == {f"{uuid}/{name}" for uuid in (first, second) for name in names}
    assert not list(home.rglob("weights"))

    checkpoint = client.get_checkpoint(first)
    checkpoint.download(tmp_path / "copy")
    assert contents(tmp_path / "copy") == FILES
    version = client.create_model("m").register_version(first)

    with Server(home) as server, monkeypatch.context() as patch:
        route = f"/api/v1/checkpoints/{first}/download"
        assert server.http.get(route, params={"path": "weights"}).content == FILES["weights"]
        with tarfile.open(fileobj=io.BytesIO(server.http.get(route).content)) as tar:
            tar.extractall(tmp_path / "tar", filter="data")
        assert contents(tmp_path / "tar") == FILES
        patch.setenv("UNDETERRED_URL", server.url)
        patch.setenv("UNDETERRED_TOKEN", server.token)
        client.get_checkpoint(first).download(tmp_path / "served")
        assert contents(tmp_path / "served") == FILES

    client.export_experiments(1, tmp_path / "archive")
    with monkeypatch.context() as patch:
        patch.setenv("UNDETERRED_HOME", str(tmp_path / "other"))
        client.import_experiments(tmp_path / "archive")
        assert contents(tmp_path / "other" / "checkpoints" / second) == FILES

        # A store that never heard of a checkpoint finds it by its name in the bucket.
        patch.setenv("UNDETERRED_HOME", str(tmp_path / "stranger"))
        with core.init(checkpoint_storage=s3.setting | KEYS) as context:
            context.checkpoint.download(second, tmp_path / "foreign")
            with pytest.raises(CheckpointNotFound):
                context.checkpoint.get_metadata("no-such-checkpoint")
        assert contents(tmp_path / "foreign") == FILES

    client.get_checkpoint(second).remove_files(["deep"])
    assert s3.objects(f"{s3.prefix}/{second}") == {"weights", "deep2", "metadata.json"}
    version.delete()
    client.get_experiment(1).delete()
    assert s3.objects(s3.prefix) == set()


def test_artifacts_go_to_an_output_uri_with_keys_from_the_environment(s3, home, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    uri = f"s3://{s3.url.removeprefix('http://')}/{s3.bucket}/{s3.prefix}"
    with undeterred.init(output_uri=uri, capture=False) as run:
        run.log_artifact("vocabulary", {"a": 1})
        run.log_artifact("vocabulary", {"a": 2})
    assert len(s3.objects(s3.prefix)) == 1
    assert client.get_trial(run.id).artifact("vocabulary").load() == {"a": 2}
    assert not list(home.glob("buckets/*"))
    client.get_experiment(1).delete()
    assert s3.objects(s3.prefix) == set()


def test_a_large_file_goes_in_parts_and_a_changed_one_is_caught(s3, tmp_path):
    large = random.Random(0).randbytes(2 * services.PART_BYTES + 5)
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        uuid = save(context, files={"large": large, "small": b"right"})
        key = f"{s3.prefix}/{uuid}"
        assert s3.client.head_object(Bucket=s3.bucket, Key=f"{key}/large")["ETag"].endswith('-3"')
        client.get_checkpoint(uuid).download(tmp_path / "copy")
        copied = (tmp_path / "copy" / "large").read_bytes()
        assert hashlib.sha256(copied).digest() == hashlib.sha256(large).digest()

        s3.client.put_object(Bucket=s3.bucket, Key=f"{key}/small", Body=b"wrong")
        changed = f"s3://tests/{key}/small has changed since it was stored"
        with pytest.raises(StorageError, match=changed):
            context.checkpoint.download(uuid, tmp_path / "restored")
    with pytest.raises(StorageError, match=changed):
        client.get_checkpoint(uuid).download(tmp_path / "again")
    assert not (tmp_path / "restored").exists()
    assert not contents(tmp_path / "again")

    s3.client.delete_object(Bucket=s3.bucket, Key=f"{key}/small")
    with pytest.raises(CheckpointNotFound, match=f"has lost s3://tests/{key}/small"):
        client.create_model("m").register_version(uuid)


def test_damage_is_told_from_a_bucket_that_refuses(s3, monkeypatch):
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        _, gone, lost, cut, changed = (f"{s3.prefix}/{save(context, step)}" for step in range(5))
    for name in s3.objects(gone):
        s3.client.delete_object(Bucket=s3.bucket, Key=f"{gone}/{name}")
    s3.client.delete_object(Bucket=s3.bucket, Key=f"{lost}/weights")
    s3.client.put_object(Bucket=s3.bucket, Key=f"{cut}/weights", Body=b"w")
    s3.client.put_object(Bucket=s3.bucket, Key=f"{changed}/weights", Body=b"x" * 999)
    store = local_store()
    saved = store.checkpoints.of_trial(1)
    assert [d.checkpoint.step for d in integrity.damaged_latest(store.home, saved)] == [4, 3, 2, 1]

    monkeypatch.setattr(keys, "find", lambda *_: {"": KEYS | {"secret_key": "wrong"}})
    with pytest.raises(StorageError, match="Cannot list"):
        integrity.damaged_latest(store.home, saved)


def test_a_file_that_is_spoiled_on_its_way_up_is_sent_again(s3, monkeypatch):
    system = services.connect(Address.of_setting(s3.setting), KEYS)
    put_file, faults = system.put_file, [1]

    def spoiling(path, key, **options):
        if key.endswith("weights") and faults[0]:
            faults[0] -= 1
            return system.pipe_file(key, b"x" * 999)
        return put_file(path, key, **options)

    monkeypatch.setattr(system, "put_file", spoiling)
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        good = save(context)
        faults[0] = 99
        with pytest.raises(StorageError, match="weights does not read back as it was sent"):
            save(context, 2)
    stored = s3.client.get_object(Bucket=s3.bucket, Key=f"{s3.prefix}/{good}/weights")
    assert stored["Body"].read() == FILES["weights"]
    assert [one.uuid for one in client.get_trial(1).list_checkpoints()] == [good]
    assert {name.partition("/")[0] for name in s3.objects(s3.prefix)} == {good}


def test_what_could_not_be_restored_is_not_listed(s3, tmp_path):
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        for name, said in {
            "a?versionId=1": r"does not list 'a\?versionId=1'",
            "b\\c": "Rename the file",
        }.items():
            with pytest.raises(StorageError, match=said):
                save(context, files={"a": b"1", name: b"2"})
        with (
            pytest.raises(StorageError, match=r"at http://[\d.:]+: Your key is too long"),
            context.checkpoint.store_path() as (folder, _),
        ):
            os.renames(shutil.copy(__file__, folder), folder.joinpath(*["l" * 250] * 5))

        deleted = save(context)
        context.checkpoint.download(deleted, tmp_path / "copy")
        context.checkpoint.delete(deleted)
        with pytest.raises(CheckpointNotFound), context.checkpoint.restore_path(deleted):
            pass
    assert not [one for one in client.get_trial(1).list_checkpoints() if one.resources]
    assert s3.objects(s3.prefix) == set()


def test_a_server_that_has_stalled_holds_up_neither_a_start_nor_a_deletion(s3, monkeypatch, caplog):
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        unwanted = save(context)
    monkeypatch.setattr(services, "ANSWER_SECONDS", 0.2)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(StorageError, match="it does not answer"):
            core.init(checkpoint_storage=s3.setting | KEYS)
        client.get_checkpoint(unwanted).delete()
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert "it does not answer. Its removal will be tried again later" in caplog.text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"secret_key": "not-the-secret"}, "Cannot list s3://tests/.* at http://.*signature"),
        ({"bucket": "nowhere"}, "There is no bucket 'nowhere' at http://127.0.0.1"),
        ({"access_key": None, "secret_key": None, "prefix": "x"}, "Unable to locate credentials"),
    ],
)
def test_a_wrong_setting_shows_at_once_and_spoils_no_good_keys(s3, home, changes, said):
    location = locations.tried_out(Home(home), s3.setting | KEYS)
    with pytest.raises(StorageError, match=said) as raised:
        core.init(checkpoint_storage=s3.setting | KEYS | changes)
    assert "\n" not in str(raised.value)
    assert client.list_experiments() == []
    assert locations.tried_out(Home(home), s3.setting | dict.fromkeys(KEYS, "********")) == location
    assert s3.objects(s3.prefix) == set()


def test_a_node_needs_only_the_variables(s3, home, tmp_path, monkeypatch):
    location = locations.tried_out(Home(home), s3.setting | KEYS)
    on_a_node = Home(tmp_path / "node")
    with pytest.raises(StorageError, match="credentials"):
        locations.backend(on_a_node, location).try_out()
    for name, value in keys.environment(Home(home), [location, "checkpoints"]).items():
        monkeypatch.setenv(name, value)
    locations.backend(on_a_node, f"{location}/deeper").try_out()


DIES_UPLOADING = """
import os, sys, undeterred
from undeterred import core
from undeterred.storage.buckets.bucket import Bucket

def upload_one_and_die(self, path, target, digest, upload=Bucket._upload):
    upload(self, path, target, digest)
    begin = {"Bucket": target.bucket, "Key": target.path + ".large"}
    self._session.ask("write", target, lambda s: s.call_s3("create_multipart_upload", **begin))
    os.kill(os.getpid(), 9)

run = undeterred.init(output_uri=sys.argv[1], capture=False)
run.log_artifact("whole", {"a": 1})
Bucket._upload = upload_one_and_die
run.log_artifact("half", {"a": 2})
"""


def test_what_a_crash_leaves_is_cleared_by_the_next_command(s3, home, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    uri = f"s3://{s3.bucket}/{s3.prefix}?endpoint_url={s3.url}"
    died = subprocess.run([sys.executable, "-c", DIES_UPLOADING, uri], timeout=100)
    assert died.returncode == -signal.SIGKILL
    assert (len(s3.objects(s3.prefix)), len(s3.unfinished_uploads(s3.prefix))) == (2, 1)

    assert client.get_trial(1).artifact("whole").load() == {"a": 1}
    assert (len(s3.objects(s3.prefix)), s3.unfinished_uploads(s3.prefix)) == (1, [])
    assert not list(home.rglob("staging"))


def test_a_long_outage_fails_a_save_and_puts_off_a_removal(s3, home, monkeypatch, caplog):
    monkeypatch.setenv("UNDETERRED_STORAGE_PATIENCE", "0.1")
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        kept, unwanted = save(context), save(context, 2)
        s3.stop()
        with pytest.raises(StorageError, match=r"Cannot write s3://.*after trying for 0\.1 s"):
            save(context, 3)
    assert "Its removal will be tried again later" in caplog.text

    with monkeypatch.context() as patch:
        patch.setattr(services, "connect", lambda *_: pytest.fail("The bucket was asked."))
        client.get_checkpoint(unwanted).delete()
        listed = client.get_trial(1).list_checkpoints()
    assert [one.uuid for one in listed if one.resources] == [kept]

    s3.start()
    assert s3.objects(f"{s3.prefix}/{unwanted}")
    (note,) = home.glob("buckets/*.failed")
    os.utime(note, (0, note.stat().st_mtime - bucket.REST_SECONDS - 1))
    client.list_experiments()
    assert {name.partition("/")[0] for name in s3.objects(s3.prefix)} == {kept}


def test_the_code_is_uploaded_again_only_if_its_last_copy_has_gone(s3, home, project, monkeypatch):
    project.write("lib/model.py", "size = 1")
    code = snapshot.save(Home(home), snapshot.list_code(project.folder))
    uploads, upload = [], bucket.Bucket._upload
    monkeypatch.setattr(
        bucket.Bucket, "_upload", lambda *a: (uploads.append(a[1].name), upload(*a))
    )
    with core.init(checkpoint_storage=s3.setting | KEYS) as context:
        link = open_link(msgspec.structs.replace(context._attempt.link.spec, snapshot=code))
        for step, uploaded in enumerate([1, 1, 1, 2]):
            folder = link.begin_checkpoint()
            link.extract_code(folder / "code")
            link.commit_checkpoint(folder, step, 0.0, {})
            assert contents(link.checkpoint_folder(folder.name)) == {
                "code/lib/model.py": b"size = 1"
            }
            assert uploads.count("model.py") == uploaded
            if step == 2:
                link.delete_checkpoint(folder.name)
        link.close()
