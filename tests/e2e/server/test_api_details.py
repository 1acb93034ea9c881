"""One trial or experiment through the API: its records, its downloads and its timeline."""

import io
import json
import math
import os
import tarfile

import psutil
import pytest
from curve_support import Recording
from ruamel.yaml import YAML
from server_support import Server

from undeterred.catalog import schema as t
from undeterred.catalog.results import timeline
from undeterred.catalog.rows import State
from undeterred.journal import records
from undeterred.journal.records import LogLines, MediaKind, Outcome, Report, Split
from undeterred.storage import snapshot
from undeterred.system.home import Home
from undeterred.tracking import artifacts, media

SECRET = "a-secret-that-stays-hidden"
CODE = {"train.py": b"print('<b>')\n", "pkg/model.py": b"width = 3\n"}
WEIGHTS = {"weights": os.urandom(2**20 + 7), "sub/empty": b"", f"sub/{'é' * 120}.html": b"<b>"}
CONFIG = {
    "searcher": {"metric": "accuracy", "smaller_is_better": False},
    "hyperparameters": {"optimizer": {"lr": {"type": "log"}}, "depth": {"type": "int"}},
    "environment": {"environment_variables": [f"API_TOKEN={SECRET}"]},
}


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def unpacked(response):
    assert response.headers["content-disposition"].startswith("attachment"), response.text
    with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def fetch(server, route, **query):
    return server.http.get(f"/api/v1/{route}", params=query)


def save_checkpoint(recording, contents):
    folder = write(recording.link.begin_checkpoint(), contents)
    recording.link.commit_checkpoint(folder, 10, recording.began, {"steps_completed": 10})
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("details") / "store") as running:
        yield running


@pytest.fixture(scope="module")
def trial(server):
    outside = write(server.home.parent / "outside", {"private": SECRET.encode()})
    code = snapshot.list_code(write(server.home.parent / "code", CODE))
    saved = snapshot.save(Home(server.home), code)
    with Recording(server.home, "<b>", {"lr": math.nan}, CONFIG, snapshot=saved) as recorded:
        link, own = recorded.link, recorded.link.trial_folder()
        link.append(LogLines(1.0, 0, "stdout", [f"line {n}" for n in range(10)]))
        link.append(LogLines(2.0, 1, "stderr", ["100% <b>"]))
        link.append(records.Media(MediaKind.TABLE, "t", "s", 1, 1.0, b"{}"))
        for step in (5, 2):
            link.append(records.Media(MediaKind.IMAGE, "i", "s", step, 1.0, media.image([[0]])[1]))
        link.append(records.Media(MediaKind.IMAGE, "svg", "s", 1, 1.0, b"<svg/>"))
        link.append(records.Provenance({"git": {"commit": "abc"}}))
        recorded.splits(train=Split([1, 2, "=3"]), test=Split([2]), other=Split([1], "elsewhere"))
        recorded.checkpoint_folder = save_checkpoint(recorded, WEIGHTS)
        artifacts.save(link, "a/folder", write(server.home.parent / "folder", WEIGHTS))
        artifacts.save(link, "bytes", b"<script>")
        artifacts.refer(link, "reference", outside / "private")
        write(own / "work", {**CODE, "out/result.txt": b"42", os.fsdecode(b"\xff"): b""})
        write(own / "model_dir", {"logs/1/note": b"hello"})
        write(own / "attempts/1", {"attempt.msgpack": SECRET.encode()})
        (own / "work/data").symlink_to(outside)
        (own / "work/link").symlink_to(outside / "private")
    recorded.experiment_id = link.spec.experiment_id
    return recorded


def test_a_trial_says_what_it_is_and_nothing_of_its_processes(server, trial):
    found = server.get(f"trials/{trial.id}")
    assert (found["name"], found["state"], found["hparams"]) == ("<b>", "COMPLETED", {"lr": "NaN"})
    (attempt,) = found["attempts"]
    assert attempt["outcome"] == "completed" and "processes" not in attempt
    environment = server.get(f"trials/{trial.id}/environment")
    assert (environment["git"], environment["packages"]) == ({"commit": "abc"}, None)


def test_an_experiment_ranks_its_trials_and_hides_its_secrets(server):
    ids = []
    for number, scores in enumerate([[math.nan], [0.5, 0.2], [0.1, 0.9, 0.3]]):
        hparams = {"optimizer": {"lr": number}}
        with Recording(server.home, "s", hparams, CONFIG, external_experiment_id="s") as recorded:
            for step, score in enumerate(scores):
                recorded.link.append(Report("validation", step, 1.0, {"accuracy": score}))
        ids.append(recorded.id)
    own = f"experiments/{recorded.link.spec.experiment_id}"
    ranking, detail, config = (server.get(own + part) for part in ("/ranking", "", "/config"))
    ranked = [(one["id"], one["hparams"], one["best_validation"]) for one in ranking["trials"]]
    assert ranked == [(ids[n], {"optimizer.lr": n}, x) for n, x in [(2, 0.9), (1, 0.5), (0, None)]]
    assert ranking["logarithmic"] == ["optimizer.lr"]
    assert server.get(f"{own}/ranking", limit=1) == {**ranking, "trials": [detail["best_trial"]]}
    assert YAML().load(config["resolved"]) == detail["config"]
    assert "API_TOKEN" in config["written"] and SECRET not in json.dumps([detail, config])


def test_a_log_pages_both_ways_and_filters(server, trial):
    def read(**query):
        page = server.get(f"trials/{trial.id}/logs", **query)
        return [line["text"] for line in page["lines"]], page

    texts, last = read(limit=2)
    assert (texts, last["more"]) == (["line 9", "100% <b>"], True)
    texts, earlier = read(before=last["lines"][0]["id"], limit=9)
    assert (texts, earlier["more"]) == ([f"line {n}" for n in range(9)], False)
    texts, first = read(after=0, limit=2)
    assert texts + read(after=first["cursor"], limit=1)[0] == ["line 0", "line 1", "line 2"]
    for only in ({"search": "%"}, {"search": "<B"}, {"rank": 1}, {"stream": "stderr"}):
        assert read(**only)[0] == ["100% <b>"]
    assert read(search="absent")[1] == {"lines": [], "more": False, "cursor": last["cursor"]}


def test_only_a_png_is_served_as_an_image(server, trial):
    image, svg, table = server.get(f"trials/{trial.id}/media")
    assert (image["kind"], image["steps"], table["kind"]) == ("image", [2, 5], "table")
    answers = [fetch(server, f"media/{one['ids'][0]}") for one in (image, svg, table)]
    assert [a.headers["content-type"] for a in answers] == ["image/png", *["application/json"] * 2]
    assert answers[0].content == media.image([[0]])[1]
    assert all("sandbox" in answer.headers["content-security-policy"] for answer in answers)


def test_splits_have_their_overlap_and_a_csv(server, trial):
    train = server.get(f"trials/{trial.id}/splits")[-1]
    assert (train["size"], train["overlap"]) == (3, {"other": None, "test": 1})
    route = f"trials/{trial.id}/splits/download"
    assert fetch(server, route, name="train").text == "split,id\ntrain,1\ntrain,2\ntrain,'=3\n"
    assert len(fetch(server, route).text.splitlines()) == 6


def test_downloads_give_back_what_was_stored(server, trial):
    own, code = f"trials/{trial.id}", f"experiments/{trial.experiment_id}/code"
    (listed,) = server.get(f"{own}/checkpoints")
    checkpoint, artifact = f"checkpoints/{listed['uuid']}/download", f"{own}/artifacts/download"
    whole = unpacked(fetch(server, checkpoint))
    assert {name: len(content) for name, content in whole.items()} == listed["files"]
    assert json.loads(whole.pop("metadata.json")) == {"steps_completed": 10}
    assert whole == unpacked(fetch(server, artifact, name="a/folder")) == WEIGHTS
    assert set(unpacked(fetch(server, checkpoint, path="sub"))) == set(WEIGHTS) - {"weights"}
    assert unpacked(fetch(server, f"{code}/download")) == CODE
    assert server.get(code, limit=1) == {"total": 2, "files": {"pkg/model.py": 10}}
    assert server.get(f"{own}/files") == {"total": 1, "files": {"out/result.txt": 2}}
    assert unpacked(fetch(server, f"{own}/files/download")) == {"out/result.txt": b"42"}
    for route, query, content in [
        (checkpoint, {"path": list(WEIGHTS)[2]}, b"<b>"),
        (artifact, {"name": "bytes"}, b"<script>"),
        (f"{code}/download", {"path": "train.py"}, CODE["train.py"]),
        (f"{own}/files/download", {"folder": "model_dir", "path": "logs/1/note"}, b"hello"),
    ]:
        answer = fetch(server, route, **query)
        assert answer.content == content
        assert answer.headers["content-type"] == "application/octet-stream"
        assert answer.headers["content-disposition"].startswith("attachment")


def test_no_download_leads_out_of_its_folder(server, trial):
    own, private = f"trials/{trial.id}", server.home.parent / "outside/private"
    (trial.checkpoint_folder / "unlisted").write_text(SECRET)
    paths = ["../attempts/1/attempt.msgpack", "..", "/", str(private), "link", "data/private"]
    for route in (
        f"{own}/files",
        f"{own}/artifacts",
        f"checkpoints/{trial.checkpoint_folder.name}",
        f"experiments/{trial.experiment_id}/code",
    ):
        for path in [*paths, "unlisted", "\0"]:
            assert fetch(server, f"{route}/download", name="bytes", path=path).status_code == 404
    assert fetch(server, f"{own}/files/download", folder="attempts").status_code == 400
    assert "only refers" in fetch(server, f"{own}/artifacts/download", name="reference").text

    with Recording(server.home) as other:
        folder = save_checkpoint(other, {"swapped": b""})
        (folder / "swapped").unlink()
        (folder / "swapped").symlink_to(private)
        other.link.trial_folder().mkdir(parents=True, exist_ok=True)
        (other.link.trial_folder() / "work").symlink_to(private.parent)
    assert fetch(server, f"checkpoints/{folder.name}/download").status_code == 404
    assert unpacked(fetch(server, f"trials/{other.id}/files/download")) == {}


def test_an_archive_is_never_held_in_memory(server, trial):
    large = trial.link.trial_folder() / "model_dir/large/sparse"
    write(large.parent, {large.name: b""})
    os.truncate(large, 2**32)
    route, query = f"/api/v1/trials/{trial.id}/files/download", "folder=model_dir&path=large"
    with server.http.stream("GET", f"{route}?{query}") as answer:
        assert (
            tarfile.TarInfo.frombuf(next(answer.iter_bytes(512)), "utf-8", "strict").size == 2**32
        )
        assert psutil.Process(server.process.pid).memory_info().rss < 2**30
    large.unlink()


def test_what_is_missing_or_malformed_is_refused(server, trial):
    huge, parts = 10**30, "logs media splits environment timeline checkpoints artifacts files"
    missing = [f"trials/{huge}/{part}" for part in parts.split()]
    missing += [f"experiments/{huge}/{part}" for part in ("config", "ranking", "code")]
    missing += [f"{kind}/{huge}" for kind in ("trials", "experiments", "media")]
    missing += ["checkpoints/none/download", f"trials/{trial.id}/splits/download?name=none"]
    assert {server.http.get(f"/api/v1/{route}").status_code for route in missing} == {404}
    for name in ("after", "before", "limit", "rank", "stream"):
        assert fetch(server, f"trials/{trial.id}/logs", **{name: huge}).status_code == 400


def test_the_timeline_names_each_stretch_by_what_ended_it(server, monkeypatch):
    with Recording(server.home) as recorded:
        append, began = recorded.link.append, recorded.began - 100
        append(records.Scalars("system", 0, began + 1, {"cpu": 1.0}))
        append(records.Scalars("training", 1, began + 2, {"loss": 1.0}))
        for group, step, seconds in [
            ("training", 5, 4),
            ("training", 10, 6),
            ("validation", 10, 7),
        ]:
            append(Report(group, step, began + seconds, {"m": 1.0}))
        folder = recorded.link.begin_checkpoint()
        recorded.link.commit_checkpoint(folder, 10, began + 8, {}, replays_after=began + 9)
        append(Report("validation", 20, began + 12, {"m": 1.0}))
    store = recorded.store
    for outcome in (Outcome.LOST, Outcome.PREEMPTED):  # Each hides what followed the checkpoint.
        store.attempts.end(store.attempts.start(recorded.id), outcome, State.COMPLETED)
    with store.database.writing() as connection:
        connection.execute(t.trials.update().filter_by(id=recorded.id).values(created=began - 3))
        first = t.attempts.update().filter_by(trial_id=recorded.id, number=1)
        connection.execute(first.values(outcome=Outcome.FAILED))
        for number, (start, end) in enumerate([(0, 13), (14, 20), (30, 31)], start=1):
            own = t.attempts.update().filter_by(trial_id=recorded.id, number=number)
            connection.execute(own.values(started=began + start, ended=began + end))

    spans = server.get(f"trials/{recorded.id}/timeline")
    stretches = [(span["attempt"], one) for span in spans for one in span["stretches"]]
    assert [(attempt, s["phase"], round(s["end"] - s["start"], 3)) for attempt, s in stretches] == [
        (None, "queued", 3),
        (1, "starting", 2),
        (1, "training", 4),
        (1, "validating", 1),
        (1, "checkpointing", 2),
        (1, "running", 4),
        (None, "restarting", 1),
        (2, "unknown", 6),
        (None, "paused", 10),
        (3, "running", 1),
    ]
    monkeypatch.setattr(timeline, "MAX_STRETCHES", 4)
    row, attempts = store.catalog.trial(recorded.id), store.attempts.of_trial(recorded.id)
    crowded = timeline.of_trial(store.database, row, attempts, now=0)[1]
    assert (crowded.stretches, crowded.seconds) == ([], spans[1]["seconds"])
    store.database.disconnect()
