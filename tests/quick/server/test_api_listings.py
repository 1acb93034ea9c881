"""Lists of experiments and trials, models and slots, over HTTP."""

import csv
import io
import math

import pytest
from server_support import Server

from undeterred import client, init
from undeterred.catalog.store import Store
from undeterred.experimental import core_v2
from undeterred.orchestration.host.machine import Machine
from undeterred.orchestration.host.slots import SlotQueue

FORMULA = "=HYPERLINK(1)"
HUGE = 10**30
# Name, project, labels, learning rate and validation losses of experiments and trials 1 to 4.
RUNS = [
    ("first", "vision", ["a"], 0.1, [0.2, 0.6]),
    (FORMULA, "vision", ["a", "b"], 0.2, [0.9, 0.4]),
    ("diverged", "speech", [], 0.3, [0.1, math.nan]),
    ("archived", "speech", ["b"], 0.4, [0.5]),
]
# Experiment 5 has trials 5 to 7, with these accuracies, and experiment 6 has no trials.
SCORES = [0.7, 0.9, 0.8]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("listed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNDETERRED_HOME", str(folder / "store"))
        patch.setenv("UNDETERRED_SLOTS", str(folder / "slots"))
        for name in ("UNDETERRED_URL", "UNDETERRED_DATABASE", "UNDETERRED_ATTEMPT"):
            patch.delenv(name, raising=False)
        fill_store()
        running = Server(folder / "store")
    with running:
        yield running


def fill_store():
    for name, project, tags, lr, losses in RUNS:
        hparams = {"lr": lr, "same": 1, "@cell": "-1+2"}
        with init(project=project, name=name, tags=tags, hparams=hparams, capture=False) as run:
            for loss in losses:
                run.log({"loss": loss}, group="validation")
    searcher = {"name": "custom", "metric": "accuracy", "smaller_is_better": False}
    for number, score in enumerate(SCORES):
        config = core_v2.Config(
            name="sweep",
            hparams={"width": number},
            searcher=searcher,
            external_experiment_id="sweep",
            external_trial_id=str(number),
        )
        with core_v2.init_context(config=config) as context:
            context.train.report_validation_metrics(10, {"accuracy": score})
            with context.checkpoint.store_path({"steps_completed": 10}) as (path, _):
                (path / "weights").write_bytes(b"x" * 1000)
    client.get_experiment(4).archive()
    Store().catalog.create_experiment({"name": "unstarted"})


def ids(server, path, **query):
    return [row["id"] for row in server.get(path, **query)[path]]


def test_trials_are_filtered_sorted_and_paged(server):
    assert ids(server, "trials") == [7, 6, 5, 4, 3, 2, 1]
    assert ids(server, "trials", sort="validation.loss") == [2, 4, 1, 3, 5, 6, 7]
    assert ids(server, "trials", sort="min(validation.loss)", limit=2, offset=1) == [1, 2]
    assert ids(server, "trials", filter="hparams.lr > 0.15 and validation.loss < 1") == [4, 2]
    assert ids(server, "trials", experiment_id=5, sort="-validation.accuracy") == [6, 7, 5]
    assert ids(server, "trials", experiment_id=HUGE) == []
    assert server.get("trials", limit=0)["total"] == 7


@pytest.mark.parametrize("path", ["trials", "experiments"])
def test_projects_labels_states_and_archiving_narrow_a_list(server, path):
    projects = {project["name"]: project for project in server.get("projects")}
    assert projects["speech"]["experiment_count"] == 2
    assert ids(server, path, project_id=projects["speech"]["id"]) == [4, 3]
    assert ids(server, path, label="b") == [4, 2]
    assert ids(server, path, label=["a", "b"]) == [2]
    assert ids(server, path, label="b", archived=False) == [2]
    assert ids(server, path, archived=True, state=["COMPLETED", "ERROR"]) == [4]
    assert ids(server, path, state="ERROR") == []
    assert {label["name"]: label["experiment_count"] for label in server.get("labels")} == {
        "a": 2,
        "b": 2,
    }


def test_an_experiment_has_its_own_state_and_its_best_trials_values(server):
    listed = server.get("experiments", columns="hparams.width,validation.accuracy")
    unstarted, sweep = listed["experiments"][:2]
    assert (unstarted["trial_id"], unstarted["values"], unstarted["state"]) == (None, {}, "PAUSED")
    assert (sweep["trial_id"], sweep["trial_count"], sweep["best_validation"]) == (6, 3, 0.9)
    assert sweep["values"] == {"hparams.width": 1, "validation.accuracy": 0.9}
    assert ids(server, "experiments", filter="hparams.width == 1") == [5]
    assert ids(server, "experiments", filter="hparams.width == 2") == []
    assert ids(server, "experiments", filter='state == "paused" and created > 0') == [6]
    assert ids(server, "experiments", filter="id >= 5 or hparams.lr == 0.1") == [6, 5, 1]
    assert ids(server, "experiments", sort="validation.loss,-created") == [2, 4, 1, 6, 5, 3]


def test_default_columns_tell_trials_apart_whatever_the_page(server):
    listed = server.get("trials", label="a")
    assert listed["columns"] == ["validation.loss", "hparams.lr"]
    assert server.get("trials", label="a", filter="id == 1")["columns"] == listed["columns"]
    assert server.get("trials")["columns"][0] == "validation.accuracy"
    (diverged,) = server.get("trials", filter="id == 3", columns="validation.loss")["trials"]
    assert diverged["values"] == {"validation.loss": "NaN"}
    assert server.get("columns", search="LOSS")["columns"] == [
        {"name": "validation.loss", "kind": "series", "trial_count": 4}
    ]


@pytest.mark.parametrize("path", ["trials", "experiments"])
def test_csv_has_every_match_and_no_formula(server, path):
    query = {"label": "a", "columns": "hparams.@cell,hparams.lr", "sort": "id"}
    response = server.http.get(f"/api/v1/{path}.csv", params=query)
    assert response.headers["content-disposition"].startswith("attachment")
    rows = list(csv.DictReader(io.StringIO(response.text)))
    assert [(row["name"], row["hparams.@cell"], row["hparams.lr"]) for row in rows] == [
        ("first", "'-1+2", "0.1"),
        (f"'{FORMULA}", "'-1+2", "0.2"),
    ]


@pytest.mark.parametrize("path", ["trials", "experiments"])
def test_mistakes_are_named(server, path):
    for query, cause in [
        ({"filter": "hparams.lr <"}, "at character 13"),
        ({"filter": 'name == "\0"'}, "filter"),
        ({"sort": "labels"}, "labels"),
        ({"sort": ",".join(["id"] * 9)}, "at most 8"),
        ({"columns": "name"}, "name is not"),
        ({"columns": ",".join(f"a.b{n}" for n in range(101))}, "at most 100"),
        ({"state": "asleep"}, "state"),
        ({"limit": 1001}, "limit"),
        ({"offset": HUGE}, "offset"),
    ]:
        response = server.http.get(f"/api/v1/{path}", params=query)
        assert response.status_code == 400, query
        assert cause in response.json()["error"]
    (warning,) = server.get(path, filter="validation.los < 1")["warnings"]
    assert "validation.loss" in warning


def test_a_checkpoint_becomes_a_models_version(server, monkeypatch):
    monkeypatch.setenv("UNDETERRED_HOME", str(server.home))
    (checkpoint,) = Store().checkpoints.of_trial(6)
    model = server.http.post("/api/v1/models", json={"name": "net", "description": "Mine"}).json()
    path = f"/api/v1/models/{model['id']}/versions"
    server.http.post(path, json={"checkpoint_uuid": checkpoint.uuid, "comment": "best"})

    assert [(m["name"], m["version_count"]) for m in server.get("models")] == [("net", 1)]
    (version,) = server.http.get(path).json()
    on_disk = (server.home / "checkpoints" / checkpoint.uuid).iterdir()
    assert version["size"] == sum(file.stat().st_size for file in on_disk)
    assert (version["number"], version["trial_id"], version["experiment_name"]) == (1, 6, "sweep")
    assert (version["step"], version["validation"]) == (10, {"accuracy": 0.9})

    assert server.http.post(path, json={"checkpoint_uuid": "none"}).status_code == 404
    assert server.http.get(f"/api/v1/models/{HUGE}/versions").status_code == 404
    for name in ['"net"', '" "', '"12"', '"\\ud800"', '"\\u0000"', "3"]:
        body, headers = f'{{"name": {name}}}', {"Content-Type": "application/json"}
        assert server.http.post("/api/v1/models", content=body, headers=headers).status_code == 400


def test_slots_show_who_holds_them_and_who_waits(server, monkeypatch):
    monkeypatch.setenv("UNDETERRED_SLOTS", str(server.home.parent / "slots"))
    machine = Machine.detect()
    assert [use["state"] for use in server.get("slots")] == ["free"] * machine.slots
    holder = SlotQueue("a notebook", machine.terms_for(machine.slots))
    waiter = SlotQueue("a shell", machine.terms_for(1))
    try:
        assert holder.try_to_take()
        assert waiter.try_to_take() is None
        uses = [(use["state"], use["purpose"]) for use in server.get("slots")]
    finally:
        holder.close()
        waiter.close()
    assert uses == [("held", "a notebook")] * machine.slots + [("waiting", "a shell")]


def test_what_a_script_recorded_cannot_be_steered(server):
    for verb in ("pause", "resume", "cancel", "kill", "clone"):
        assert server.http.post(f"/api/v1/experiments/1/{verb}").status_code == 400, verb
        assert server.http.post(f"/api/v1/experiments/{HUGE}/{verb}").status_code == 404, verb
    assert server.http.post("/api/v1/trials/1/kill").status_code == 400
    assert server.http.post(f"/api/v1/trials/{HUGE}/kill").status_code == 404
    assert server.http.post("/api/v1/experiments/6/pause").json() == {"state": "PAUSED"}
    body, headers = '{"config": "\\ud800"}', {"Content-Type": "application/json"}
    refused = server.http.post("/api/v1/experiments/6/clone", content=body, headers=headers)
    assert "body.config" in refused.json()["error"]
