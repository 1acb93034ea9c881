"""What only a server adds to the contract: roles, bad requests, other versions, and streams."""

import io
import itertools
import json
import math
import os
import tarfile
import types
from pathlib import Path

import httpx
import msgspec
import pytest
from recording import open_trial, record_scores, save, uuid_at
from support import local_store

from undeterred import client
from undeterred.catalog.entities.users import Role
from undeterred.catalog.results.folders import CheckpointFolder, WorkingFolder
from undeterred.client import _downloads
from undeterred.config.loading import Draft
from undeterred.errors import (
    ForbiddenException,
    InvalidConfigurationException,
    InvalidExperimentException,
    InvalidFilter,
    NotFoundException,
    StorageError,
    UndeterredError,
)
from undeterred.link.http import wire
from undeterred.service.access import connect
from undeterred.service.host import Proposal
from undeterred.service.operations import OPERATIONS
from undeterred.storage.snapshot import Source
from undeterred.system.home import Home


@pytest.fixture
def http(served):
    bearer = {"Authorization": f"Bearer {os.environ['UNDETERRED_TOKEN']}"}
    with httpx.Client(base_url=f"{served.url}/api/v1", headers=bearer) as made:
        yield made


@pytest.fixture
def store(served):
    with connect(Home.from_environment()) as remote:
        yield remote


def catalog_dump():
    with local_store().database.reading() as connection:
        lines = connection.connection.driver_connection.iterdump()
        return [line for line in lines if "tokens" not in line]


def test_values_arrive_exactly(served, home):
    odd = {"seed": 2**70, "low": -(2**70), "name": "é"}
    values = [math.nan, -math.inf, 0.1 + 0.2, 5e-324]
    with open_trial(hparams={"lr": 1e-4}) as context:
        for step, value in enumerate(values):
            context.run.log({"loss": value}, step=2**62 + step)
    trial = client.get_trial(1)
    assert list(map(repr, trial.series("loss").value.tolist())) == list(map(repr, values))
    assert trial.series("loss").step.tolist() == [2**62 + step for step in range(4)]
    assert client.create_model("m", metadata=odd).metadata == local_store().registry.get(1).metadata
    assert wire.decode(wire.encode({"\udcff": odd})) == {"\udcff": odd}
    with pytest.raises(InvalidFilter, match="at character") as refused:
        client.find_trials("id <")
    assert refused.value.position == 4


def test_a_viewer_reads_without_secrets_and_changes_nothing(http, monkeypatch, tmp_path):
    record_scores([1], environment={"environment_variables": ["HF_TOKEN=hunter2"]})
    assert "hunter2" in str(local_store().catalog.experiment(1).config)
    token = local_store().users.create("vera", Role.VIEWER)
    monkeypatch.setenv("UNDETERRED_TOKEN", token)
    http.headers["Authorization"] = f"Bearer {token}"
    before = catalog_dump()

    assert client.whoami().username == "vera"
    assert Path(client.get_trial(1).top_checkpoint().download(tmp_path / "out"), "weights").exists()
    for name, arguments in (("experiment", {"experiment_id": 1}), ("experiments", {})):
        answer = http.post(f"/store/catalog.{name}", content=wire.encode(arguments)).content
        assert b"HF_TOKEN=" in answer and b"hunter2" not in answer
    with pytest.raises(ForbiddenException, match="needs the role member"):
        client.export_experiments(1, tmp_path / "archive")
    documented = http.get("/openapi.json").json()["paths"]
    for operation in OPERATIONS:
        role = documented[f"/api/v1{operation.path}"]["post"]["x-role"]
        assert role == operation.role.value
        assert (http.post(operation.path).status_code == 403) == (role == "member")
    assert catalog_dump() == before


def test_a_viewer_compares_trials_but_neither_forks_nor_reproduces_one(served, monkeypatch):
    for variables in (["HF_TOKEN=hunter2"], ["HF_TOKEN=hunter3", "DEBUG=1"]):
        record_scores([1], environment={"environment_variables": variables})
    monkeypatch.setenv("UNDETERRED_TOKEN", local_store().users.create("vera", Role.VIEWER))
    trial = client.get_trial(1)

    difference = repr(trial.diff(2).config)
    assert "HF_TOKEN=" in difference and "hunter" not in difference
    for start in (trial.fork, trial.reproduce):
        with pytest.raises(ForbiddenException, match="needs the role member"):
            start()


def extremes(kind):
    """Values of a type that are as unwelcome as the type allows."""
    kinds = msgspec.inspect
    match kind:
        case kinds.IntType():
            return [1, -1, 2**63, 10**30]
        case kinds.StrType() | kinds.CustomType():
            return ["Uncategorized", "", "\0/../\udcff", "%" * 60_000]
        case kinds.ListType() | kinds.CollectionType() | kinds.VarTupleType():
            return [[], *([one] for one in extremes(kind.item_type))]
        case kinds.DictType():
            return [{}, *({"a": one} for one in extremes(kind.value_type))]
        case kinds.UnionType():
            return [value for one in kind.types for value in extremes(one)]
        case kinds.EnumType():
            return [next(iter(kind.cls)).value]
        case kinds.StructType() | kinds.DataclassType() if kind.cls.__name__ != "Node":
            columns = [itertools.cycle(extremes(field.type)) for field in kind.fields]
            tag = {"type": kind.tag} if getattr(kind, "tag", None) else {}
            names = [field.name for field in kind.fields]
            return [dict(zip(names, map(next, columns), strict=True)) | tag for _ in range(4)]
        case kinds.DataclassType():
            return [{"value": None, "origin": ""}, {"value": [], "origin": "\udcff"}]
    return {kinds.BoolType: [True], kinds.FloatType: [math.nan], kinds.AnyType: [2**70]}.get(
        type(kind), [None]
    )


def test_no_argument_crashes_the_server(http):
    record_scores([1])
    accepted = 0
    for operation in OPERATIONS:
        shaped = extremes(msgspec.inspect.type_info(operation.arguments))
        encode = (lambda v: b"".join(wire.framed([v]))) if operation.upload else wire.encode
        for body in (b"\xc1", *map(encode, [{"a": b""}, *shaped])):
            response = http.post(operation.path, content=body)
            assert response.status_code < 500, (operation.name, body[:200])
            accepted += response.is_success
    assert accepted > len(OPERATIONS) / 2


def test_only_listed_operations_and_fields_exist_and_other_versions_are_told_why(http):
    record_scores([1])
    http.headers[wire.VERSION_HEADER] = "99.0"
    before = catalog_dump()
    for name, arguments in {
        "catalog.claim": {},
        "database.writing": {},
        "catalog.trial": {"trial_id": 1, "newer": True},
        "catalog.edit_experiment": {"experiment_id": 1, "edit": {"storage": "/"}},
    }.items():
        response = http.post(f"/store/{name}", content=wire.encode(arguments))
        assert response.status_code == 400 and "the client 99.0" in response.json()["error"]
    assert http.post("/store/catalog.trial", content=wire.encode({"trial_id": 1})).is_success
    assert catalog_dump() == before


def test_no_name_leads_out_of_a_folder(store, home, tmp_path):
    record_scores([1])
    work = home / "trials/1/work"
    work.mkdir(parents=True)
    (tmp_path / "private").write_text("")
    (work / "up").symlink_to(tmp_path)
    (work / "link").symlink_to(tmp_path / "private")
    for folder in (WorkingFolder(1), CheckpointFolder(uuid_at(1, 1))):
        for name in ("link", "up/private", "../../catalog.db", str(tmp_path / "private"), ""):
            with pytest.raises(NotFoundException, match="no file"):
                store.files.read(folder, name)
    sealed = store.checkpoints.get(uuid_at(1, 1))
    swapped = home / sealed.location / "metadata.json"
    swapped.unlink()
    swapped.symlink_to(tmp_path / "private")
    with pytest.raises(NotFoundException, match="leads out"):
        store.files.read(CheckpointFolder(sealed.uuid), swapped.name)
    (tmp_path / "latest").symlink_to("private")
    (home / "trials/1/model_dir").symlink_to(tmp_path)
    assert (store.files.model_dir(1), store.files.latest_folders(1)) == ({}, [])
    with pytest.raises(StorageError, match="leads out"):
        _downloads.copy_loose(types.SimpleNamespace(), WorkingFolder(1), ["../a"], tmp_path / "out")


def test_code_that_would_unpack_elsewhere_is_refused(store, project, home):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("../outside"))
    proposal = Proposal(Draft.read(project.config()), None, str(project.folder))
    with pytest.raises(InvalidExperimentException, match="cannot hold"):
        store.control.submit(proposal, Source("/", "code", {}), iter([buffer.getvalue()]))
    assert client.list_experiments() == [] and not list(home.glob("snapshots/*"))


def test_a_broken_transfer_leaves_nothing_on_either_side(http, home, tmp_path, monkeypatch):
    with open_trial() as context:
        uuid = save(context, 1, {"weights": "w" * 2**21})
    client.export_experiments(1, tmp_path / "archive")
    client.get_experiment(1).delete()
    sent = b"".join(wire.framed([{"name": "a"}, (tmp_path / "archive").read_bytes()]))
    for body, why in ((sent[:-1], "cut short"), (sent[:200] + b"??" + sent[202:], "damaged")):
        assert why in http.post("/store/archives.unpack", content=body).json()["error"]
    assert client.list_experiments() == [] and not list(home.glob("*transfer*"))
    (imported,) = client.import_experiments(tmp_path / "archive")

    whole = wire.framed
    monkeypatch.setattr(wire, "framed", lambda values: [b"".join(whole(values))[:-50]])
    with pytest.raises(StorageError, match="cut short"):
        client.get_checkpoint(uuid).download(tmp_path / "out")
    with pytest.raises(StorageError, match="cut short"):
        client.export_experiments(imported.id, tmp_path / "out" / "again")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_config_is_judged_by_the_server_and_keeps_its_lines(store, project, caplog):
    config = project.write("const.yaml", "entrypoint: run.sh\nsearcher:\n  name: singel\n")
    with pytest.raises(InvalidConfigurationException, match=r"const\.yaml:3: searcher\.name"):
        client.create_experiment(config)
    relative = {"type": "shared_fs", "host_path": "runs"}
    with pytest.raises(InvalidExperimentException, match="on the server, so it must be an abs"):
        client.create_experiment(project.config(checkpoint_storage=relative))
    elsewhere = Proposal(Draft.read(project.config(links=["data"])), None, "/on/the/laptop")
    assert "the server has no /on/the/laptop" in store.host.inspect(elsewhere).refusals[-1]

    experiment = client.create_experiment(project.config(), paused=True)
    with pytest.raises(UndeterredError, match="cannot continue"):
        experiment.continue_training(["searcher.metric=other", "profiling.sync_timings=true"])
    assert "sync_timings is ignored" in caplog.text


@pytest.mark.parametrize("through", ["the folder", "a server"])
def test_users_and_tokens(through, run, request):
    if through == "a server":
        request.getfixturevalue("served")
    users = local_store().users
    first = run("user create ../a.b --role viewer").strip()
    second = run("token create ../a.b --note laptop").strip()
    assert "already a user" in run("user create ../a.b", status=1)
    run("user set-role ../a.b member")
    assert users.authenticate(first).role is Role.MEMBER
    assert json.loads(run("user list --json"))[-1]["name"] == "../a.b"
    newest = json.loads(run("token list --json"))[-1]
    assert newest["note"] == "laptop" and second not in run("token list")
    run(f"token revoke {newest['id']}")
    assert users.authenticate(second) is None and users.authenticate(first)
    run("user delete ../a.b --yes")
    assert users.authenticate(first) is None
    assert json.loads(run("user whoami --json"))["role"] == "admin"
    assert json.loads(run("slot list --json"))[0]["slot"]
