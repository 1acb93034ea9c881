"""Runs in this process, against one real server."""

import hashlib
import logging
import os
import pickle
import socket
import threading
import time
import uuid

import msgspec
import pytest
from server_support import Server
from support import wait_until

import undeterred
from undeterred import errors
from undeterred.catalog import schema as t
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.clearml import Task
from undeterred.experimental import core_v2
from undeterred.journal import files as journal
from undeterred.journal import records
from undeterred.journal.backlog import Slice
from undeterred.journal.files import Journal, JournalFile
from undeterred.link.http import connection, messages, syncing, upload
from undeterred.link.http.connection import Connection
from undeterred.system import processes
from undeterred.system.home import Home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def store(server):
    return Store(Home(server.home))


@pytest.fixture(autouse=True)
def use_token(server, monkeypatch):
    def use(token):
        monkeypatch.setenv("UNDETERRED_TOKEN", token)
        connection._connection(server.url)._clients.clear()

    monkeypatch.setenv("UNDETERRED_URL", server.url)
    monkeypatch.setattr(upload, "ROUND_SECONDS", 0.1)
    monkeypatch.setattr(upload, "_threads", {})
    monkeypatch.setattr(upload, "_given_up_on", set())
    use(server.token)
    yield use
    # One that lingered would share the next test's token, and add its warnings to that test's.
    for lingering in list(upload._threads.values()):
        lingering._has_work = lambda: False
        wait_until(lambda lingering=lingering: not lingering._running.locked())


@pytest.fixture
def outage(monkeypatch):
    """While it is not empty, no request is sent."""
    down, streaming = [True], Connection.streaming

    def unless_down(*arguments, **options):
        if down:
            raise errors.ServerUnreachable("Cannot reach it.")
        return streaming(*arguments, **options)

    monkeypatch.setattr(Connection, "streaming", unless_down)
    yield down
    down.clear()


def begin(name="run", **arguments):
    return undeterred.init(name=name, capture=False, **arguments)


def values(store, trial_id, name="loss"):
    return store.results.series(trial_id, "training", name).value.tolist()


def state(store, trial_id):
    store.refresh()
    return store.catalog.trial(trial_id).state


def new_user(server, role):
    user = {"name": f"{role}-{uuid.uuid4().hex}", "role": role}
    return server.http.post("/api/v1/users", json=user).json()["token"]


def save(context, content, step):
    with context.checkpoint.store_path({"steps_completed": step}) as (folder, name):
        (folder / "nested" / "empty").mkdir(parents=True)
        (folder / "nested" / "weights").write_bytes(content)
    return name


def spooled(home):
    return [path for path in home.rglob("*") if path.is_file()]


def test_a_run_arrives_whole_and_can_be_continued(
    server, store, home, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(journal, "ROTATE_BYTES", 5000)
    with begin("whole", hparams={"lr": 0.1}, tags="a", output_uri=tmp_path / "out") as run:
        assert state(store, run.id) is State.RUNNING
        for step in range(300):
            run.log({"loss": step})
        run.log_artifact("model", b"first")
        run.log_artifact("model", b"second")
        assert run.last_step == 299
    assert caplog.messages == ["output_uri has no effect: the server keeps this run's files."]
    assert state(store, run.id) is State.COMPLETED
    (stored,) = (store.home.trial(run.id) / "artifacts").glob("*/*")
    assert stored.read_bytes() == b"second"
    assert store.home.locate(store.artifacts.find(run.id, "model").location) == stored.parent
    assert {path.name for path in spooled(home)} <= {
        "beginning",
        "begun",
        "ending",
        "ended",
        "sync.lock",
    }
    assert not any(server.token.encode() in path.read_bytes() for path in spooled(home))

    with pytest.raises(errors.NotFoundException, match="no run named 'other'"):
        begin(resume="other")
    with pytest.raises(ZeroDivisionError), begin("whole", resume=True) as again:
        pickle.loads(pickle.dumps(again)).log({"loss": 300})
        raise ZeroDivisionError
    assert again.id == run.id
    assert store.results.series(run.id, "training", "loss").step.tolist() == list(range(301))
    assert values(store, run.id) == list(range(301))
    trial = store.catalog.trial(run.id)
    assert (trial.state, trial.hparams, trial.labels) == (State.COMPLETED, {"lr": 0.1}, ["a"])
    assert "ZeroDivisionError" in store.attempts.of_trial(run.id)[-1].error


def test_checkpoints_and_the_trials_folder_go_there_and_back(store, tmp_path, caplog):
    ids = {"external_experiment_id": "there", "external_trial_id": "back"}
    config = core_v2.Config(searcher={"metric": "loss"}, **ids)
    weights = os.urandom(3 * 2**20)
    with core_v2.init_context(config=config, checkpoint_storage=tmp_path / "else") as context:
        context.train.report_validation_metrics(1, {"loss": 0.5})
        context.train.set_metadata({"a": 1})
        first, second = save(context, b"first", 1), save(context, weights, 2)
        context.checkpoint.delete(first)
        folder = context._attempt.link.trial_folder() / "model_dir"
        (folder / "1").mkdir(parents=True)
        (folder / "1" / "notes").write_text("notes")
        (folder / "latest").symlink_to("1")
        (folder / "data").symlink_to(tmp_path)
    assert "checkpoint_storage has no effect" in caplog.text
    assert "'model_dir/data' in the trial's folder is not sent" in caplog.text
    trial = store.home.trial(context.run.id)
    assert (trial / "model_dir" / "latest" / "notes").read_text() == "notes"
    assert list(trial.glob("tensorboard/events.*"))
    assert [row.uuid for row in store.checkpoints.of_trial(context.run.id)] == [second]
    assert not (store.home.root / "checkpoints" / first).exists()

    with core_v2.init_context(config=config) as context:
        assert context.info.latest_checkpoint == second
        with context.checkpoint.restore_path(second) as restored:
            assert (restored / "nested" / "weights").read_bytes() == weights
            assert (restored / "nested" / "empty").is_dir()
        assert context.checkpoint.get_metadata(second) == {"steps_completed": 2}
        assert context.train.get_metadata() == {"a": 1}
        assert context.train.get_experiment_best_validation() == 0.5
        assert context._attempt.link.automatic_splits(context.run.id) == {}
        with pytest.raises(errors.CheckpointNotFound):
            context.checkpoint.get_metadata(first)


def test_a_run_begins_without_its_server_and_learns_its_id(store, outage, caplog):
    with pytest.raises(errors.UndeterredError, match="cannot be continued without its server"):
        begin(resume=True)
    with core_v2.init_context(config=core_v2.Config(searcher={"metric": "loss"})) as context:
        context.run.log({"loss": 1})
        context.train.report_validation_metrics(1, {"loss": 0.5})
        assert (context.run.id, context.run.last_step) == (0, 0)
        assert context.train.get_experiment_best_validation() == 0.5
        kept, spoilt = save(context, b"kept", 1), save(context, b"spoilt", 2)
        with context.checkpoint.restore_path(kept) as folder:
            assert (folder / "nested" / "weights").read_bytes() == b"kept"
        (
            context._attempt.link._files._spool.checkpoints / spoilt / "nested" / "weights"
        ).write_bytes(b"SPOILT")
        context.run.log({"loss": 2})
        outage.clear()
    assert values(store, context.run.id) == [1, 2]
    assert [row.uuid for row in store.checkpoints.of_trial(context.run.id)] == [kept]
    assert caplog.text.count("Training goes on") == 1
    assert f"Checkpoint {spoilt} was not stored" in caplog.text


def test_a_task_that_begins_without_its_server_learns_its_id(store, outage):
    task = Task.init("project", "unseen")
    assert task.id == "0"
    outage.clear()
    task.close()
    (row,) = (one for one in store.catalog.experiments() if one.name == "unseen")
    assert task.id == task.task_id == str(store.catalog.trials(row.id)[0].id)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning_logs_no_validation_twice_once_the_id_is_known(store, outage, tmp_path):
    import lightning
    from lightning_trial_support import QUIET, Fragile, loaders

    from undeterred.lightning import DetCallback, Logger

    class Model(Fragile, lightning.LightningModule):
        pass

    def come_back():
        outage.clear()
        wait_until(lambda: logger.run.id)

    logger = Logger(save_dir=tmp_path, auto_connect_frameworks=False)
    model = Model({3: come_back})
    settings = {**QUIET, "max_epochs": 2, "logger": logger}
    lightning.Trainer(callbacks=DetCallback(), **settings).fit(model, *loaders())
    logger.run.close()
    errors = store.results.series(logger.run.id, "validation", "error")
    assert errors.value.tolist() == list(model.errors.values())
    assert ("training", "error") not in store.results.series_names(logger.run.id)


def test_a_token_of_two_lines_is_never_quoted(use_token, server):
    use_token(f"shown once:\n{server.token}")
    with pytest.raises(errors.UnauthenticatedException, match="on one line") as refusal:
        Connection(server.url).request("GET", "/me")
    assert server.token not in str(refusal.value)


def test_closing_waits_once_and_the_first_ctrl_c_ends_the_wait(outage, monkeypatch, caplog):
    def press_ctrl_c(_seconds):
        os.kill(os.getpid(), 2)

    monkeypatch.setattr(time, "sleep", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        begin().close()
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with monkeypatch.context() as brief:
        brief.setattr(upload, "FLUSH_SECONDS", 0.1)
        begin().close()
    waits.clear()
    begin().close()
    assert not waits
    assert caplog.text.count("`undeterred sync` will deliver it") == 3


def test_answers_that_are_lost_after_the_server_committed_double_nothing(store, monkeypatch):
    request, answered = Connection.request, set()

    def losing_each_first_answer(self, method, path, **options):
        response = request(self, method, path, **options)
        if (key := (path, str(options.get("params")), response.content)) not in answered:
            answered.add(key)
            raise errors.ServerUnreachable("The answer was lost.")
        return response

    monkeypatch.setattr(Connection, "request", losing_each_first_answer)
    monkeypatch.setattr(upload, "_RETRY_SECONDS", 0)
    with core_v2.init_context(config=core_v2.Config(name="lossy")) as context:
        context.run.log({"loss": 1})
        name = save(context, b"weights", 1)
        context.run.log_artifact("a", b"a")
        context.run.log({"loss": 2})
    assert [e.state for e in store.catalog.experiments() if e.name == "lossy"] == [State.COMPLETED]
    assert values(store, context.run.id) == [1, 2]
    assert [row.uuid for row in store.checkpoints.of_trial(context.run.id)] == [name]
    assert len(list(store.home.trial(context.run.id).glob("artifacts/*"))) == 1


@pytest.mark.parametrize(
    ("role", "cause"), [(None, "does not know this token"), ("viewer", "role member")]
)
def test_a_token_that_will_not_do_warns_once_and_loses_nothing(
    server, store, use_token, caplog, role, cause
):
    use_token(new_user(server, role) if role else "wrong")
    with begin() as run:
        run.log({"loss": 1})
    assert caplog.text.count(cause) == 1
    use_token(server.token)
    assert not any(delivery.error for delivery in syncing.sync(Home.from_environment()))
    assert (state(store, run.id), values(store, run.id)) == (State.COMPLETED, [1])


def client_of(run):
    return upload._threads[run._recorder.link.spec.uuid].uploader.client


def lapse(store):
    with store.database.writing() as database:
        database.execute(t.leases.update().where(t.leases.c.expires > 0).values(expires=1))


def test_the_lease_is_renewed_while_an_upload_takes_long(store, monkeypatch):
    monkeypatch.setattr("undeterred.system.heartbeat.BEAT_SECONDS", 0.05)
    upload_file, uploading, may_go_on = (
        connection.AttemptClient.upload,
        threading.Event(),
        threading.Event(),
    )

    def slowly(*arguments):
        uploading.set()
        may_go_on.wait(60)
        upload_file(*arguments)

    monkeypatch.setattr(connection.AttemptClient, "upload", slowly)
    with begin() as run:
        run.log_artifact("large", b"large")
        assert uploading.wait(60)
        lapse(store)
        wait_until(lambda: state(store, run.id) is State.RUNNING)
        assert store.artifacts.of_trial(run.id) == []
        may_go_on.set()
    assert [row.name for row in store.artifacts.of_trial(run.id)] == ["large"]


def test_a_silent_run_is_an_error_until_it_is_heard_from(store):
    with begin() as run:
        for _ in range(2):
            lapse(store)
            assert state(store, run.id) is State.ERROR
            client_of(run).renew_lease(60)
            assert state(store, run.id) is State.RUNNING
        lapse(store)
        assert state(store, run.id) is State.ERROR
        run.log({"loss": 1})
    assert (state(store, run.id), values(store, run.id)) == (State.COMPLETED, [1])
    client_of(run).renew_lease(60)
    assert state(store, run.id) is State.COMPLETED


def test_a_local_script_under_another_host_name_has_a_lease_too(monkeypatch):
    monkeypatch.delenv("UNDETERRED_URL")
    monkeypatch.setattr("undeterred.system.heartbeat.BEAT_SECONDS", 0.05)
    with monkeypatch.context() as container:
        container.setattr(socket, "gethostname", lambda: "container")
        container.setattr(processes, "_BOOT", "another")
        beating = begin()
        container.setattr("undeterred.system.heartbeat.start", lambda *_: None)
        killed = begin()
    store = Store()
    with beating, killed:
        assert state(store, killed.id) is State.RUNNING
        lapse(store)
        wait_until(lambda: state(store, beating.id) is State.RUNNING)
        assert state(store, killed.id) is State.ERROR


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_dead_writers_journal_is_read_up_to_where_it_is_torn_or_damaged(
    store, tmp_path, is_damaged
):
    with begin() as run:
        pass
    spool = Home.from_environment()
    dead = processes.Process(socket.gethostname(), 1, "long ago")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes.Process, "current", lambda: dead)
        writer = Journal(tmp_path, run._recorder.link.spec.uuid)
        for step in range(3):
            writer.append(records.Scalars("training", step, 1.0, {"loss": step}))
    (file,) = JournalFile.all_in(tmp_path)
    whole = file.path.read_bytes()
    file.path.write_bytes(whole[:-1] + b"x" if is_damaged else whole[:-1])
    file.path.rename(spool.journals / file.path.name)
    assert not any(delivery.error for delivery in syncing.sync(spool))
    assert values(store, run.id) == [0, 1]
    assert [path.suffix for path in spool.journals.iterdir()] == [".damaged"] * is_damaged


def test_what_is_left_of_a_deleted_run_stays_until_it_is_discarded(store):
    with begin() as run:
        pass
    store.delete.experiment(store.catalog.trial(run.id).experiment_id)
    run.log({"loss": 1})
    spool = Home.from_environment()
    assert ["may have been deleted" in one.error for one in syncing.sync(spool)] == [True]
    assert [one.discarded for one in syncing.sync(spool, discard_unknown=True)] == [True]
    assert syncing.sync(spool) == []


class FromTheFuture(msgspec.Struct, tag="from-the-future", array_like=True):
    news: str


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    "bad", [FromTheFuture("?"), records.Scalars("training", 2**63, 1.0, {"a": 1.0})]
)
def test_a_record_that_is_unknown_or_cannot_be_applied_is_set_aside(
    store, monkeypatch, caplog, is_remote, bad
):
    if not is_remote:
        monkeypatch.delenv("UNDETERRED_URL")
        store = Store()
    with begin() as run:
        run.log({"loss": 1})
        run._recorder.link.append(bad)
        run.log({"loss": 2})
    assert (state(store, run.id), values(store, run.id)) == (State.COMPLETED, [1, 2])
    assert "malformed record was left out" in caplog.text
    (kept,) = store.home.journals.glob(f"{run._recorder.link.spec.uuid}.*.damaged")
    assert msgspec.msgpack.encode(bad) in kept.read_bytes()


def test_records_set_aside_in_several_deliveries_share_a_file_and_a_warning(store, caplog):
    with begin() as run:
        link = run._recorder.link
        for news in ("first news", "second news"):
            link.append(FromTheFuture(news))
            link.last_steps()  # It waits for a delivery.
    assert caplog.text.count("malformed record was left out") == 1
    (kept,) = store.home.journals.glob(f"{link.spec.uuid}.*.damaged")
    assert all(news in kept.read_bytes() for news in (b"first news", b"second news"))


def test_no_location_name_or_record_is_trusted(server, store, tmp_path):
    precious = tmp_path / str(uuid.uuid4())
    precious.mkdir()
    (precious / "file").write_text("mine")
    digest = records.FileDigest(1, hashlib.sha256(b"x").hexdigest())

    def deliver(*batch):
        folder = tmp_path / uuid.uuid4().hex
        folder.mkdir()
        writer = Journal(folder, attempt)
        for record in batch:
            writer.append(record)
        (file,) = JournalFile.all_in(folder)
        put(b"x")
        whole = Slice(file.writer, 0, 0, file.path.read_bytes())
        return post("journals", content=msgspec.msgpack.encode([whole]))

    def post(path, **options):
        return server.http.post(f"/api/v1/attempts/{attempt}/{path}", **options).status_code

    def put(content):
        path = f"/api/v1/attempts/{attempt}/files/{digest.sha256}"
        return server.http.put(path, params={"size": 1}, content=content).status_code

    def change(files=(), links=(), removed=()):
        put(b"x")
        changes = messages.FolderChanges(dict.fromkeys(files, digest), dict(links), list(removed))
        return post("folder", content=msgspec.msgpack.encode(changes))

    def artifact(location=str(precious), files=None, kind="file"):
        return records.ArtifactSaved("a", kind, 1.0, location, files or {"file": digest}, {})

    with begin() as run:
        attempt = run._recorder.link.spec.uuid
        checkpoint = records.CheckpointSaved(precious.name, 1, 1.0, {}, {"file": digest})
        begun = records.CheckpointBegun(precious.name, str(precious))
        assert deliver(begun, checkpoint, artifact()) == 200
        assert deliver(records.CheckpointBegun(str(uuid.uuid4()), str(precious))) == 200
        for bad in (
            checkpoint,
            records.CheckpointSaved("..", 1, 1.0, {}, {}),
            artifact(location="../.."),
            artifact(files={"../file": digest}),
            artifact(files={str(precious / "file"): digest}),
            artifact(files={"file": records.FileDigest(4, "../../../catalog.db")}),
            artifact(kind="reference"),
        ):
            assert deliver(records.Status("kept?"), bad) == 400, bad
        for malformed in (
            artifact(kind="unheard of"),
            records.Points("training", 0, 1.0, msgspec.msgpack.encode([1]), bytes(8)),
            records.Points("training", 0, 1.0, msgspec.msgpack.encode(["a"]), bytes(16)),
            records.Scalars("training", 2**63, 1.0, {"a": 1.0}),
            records.Progress("much"),
        ):
            set_aside = {*store.home.journals.glob("*.damaged")}
            assert deliver(malformed) == 200, malformed
            assert len({*store.home.journals.glob("*.damaged")} - set_aside) == 1, malformed
        assert store.results.series_names(run.id) == []
        assert len([*store.home.trial(run.id).glob("artifacts/*")]) == 1
        assert (put(b"y"), put(b"xx"), put(b"")) == (400, 400, 400)
        assert change(links={"model_dir/link": "beside"}) == 200
        for name in ("../x", "model_dir/../../x", "artifacts/x", "model_dir", "model_dir/link/x"):
            assert (change(files=[name]), change(removed=[name])) == (400, 400), name
        for target in ("..", str(precious), "../x"):
            assert change(links={"model_dir/out": target}) == 400
        for role in ("member", "viewer"):
            bearer = {"Authorization": f"Bearer {new_user(server, role)}"}
            assert post("lease", headers=bearer) == 403
    trial = store.catalog.trial(run.id)
    assert trial.status is None
    assert store.checkpoints.get(precious.name).location == f"checkpoints/{precious.name}"
    store.delete.experiment(trial.experiment_id)
    assert (precious / "file").read_text() == "mine"

    managed = store.catalog.add_trial(store.catalog.create_experiment({"name": "m"}), 0, {}, 0)
    attempt = store.attempts.start(managed).uuid
    assert post("lease") == 403
