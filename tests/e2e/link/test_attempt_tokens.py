"""What an attempt's token opens, and for how long."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from node_support import arrive, changed, free_port
from server_support import Server

from undeterred import errors
from undeterred.catalog.entities.users import Role
from undeterred.catalog.rows import State
from undeterred.catalog.runs import tokens
from undeterred.journal import records
from undeterred.journal.records import Outcome
from undeterred.link import requests
from undeterred.link.base import open_link
from undeterred.link.http import nodes
from undeterred.storage.buckets.address import Address
from undeterred.system import packing

ITS_OWN = {
    *("POST requests", "POST journals", "PUT files/{sha256}", "POST folder"),
    *("GET code", "GET checkpoints/{uuid}/file", "GET model-dir"),
}
GET_TRIAL = packing.encode(requests.GetTrial())


def status(url, token, method, path, client=httpx):
    headers = {"Authorization": f"Bearer {token}", "Accept": "text/html"}
    body = GET_TRIAL if path.endswith("/requests") else None
    return client.request(method, url + path, headers=headers, content=body).status_code


def test_of_all_routes_it_opens_only_those_that_deliver_its_own_attempt(site):
    (attempt, spec), (other, _) = site.start(), site.start()
    with Server(site.store.home.root) as server, httpx.Client() as client:
        paths = server.get("openapi.json")["paths"]
        routes = [(method.upper(), path) for path in paths for method in paths[path]]
        routes += [("GET", page) for page in ("/", "/trials/1", "/slots", "/openapi.json")]
        routes.append(("POST", "/logout"))
        assert len(routes) > 100
        for url in (server.url, site.url):
            opened = set()
            for method, path in routes:
                for named in {attempt.uuid, other.uuid} if "{attempt}" in path else {""}:
                    filled = re.sub(
                        r"\{\w+\}", str(spec.trial_id), path.replace("{attempt}", named)
                    )
                    if status(url, spec.token, method, filled, client) != 403:
                        assert named == attempt.uuid, (method, path)
                        opened.add(f"{method} {path.partition('{attempt}/')[2]}")
            assert opened == ITS_OWN
        assert client.get(f"{server.url}/login", params={"token": spec.token}).status_code == 401
        # Not even an admin may write for a managed trial.
        assert (
            status(server.url, server.token, "POST", f"/api/v1/attempts/{attempt.uuid}/requests")
            == 403
        )


def test_it_works_on_an_ordinary_server_and_a_trial_waits_out_a_restart(site, tmp_path):
    with Server(site.store.home.root) as server, ThreadPoolExecutor() as trial:
        spec = arrive(changed(site.start()[1], server=server.url), tmp_path / "node")
        link = open_link(spec)
        server.stop()
        link.report(records.Report(records.VALIDATION, 1, 1.0, {"loss": 0.25}))
        best = trial.submit(link.experiment_best)
        server.start()
        assert best.result() == 0.25
        nodes.depart(spec)


def test_the_endpoint_has_nothing_for_people(site):
    attempt, _ = site.start()
    admin = site.store.users.create("an admin", Role.ADMIN)
    for path in ("/", "/api/v1/me", f"/api/v1/attempts/{attempt.uuid}/code"):
        assert status(site.url, admin, "GET", path) == 401
    for path in ("/login", "/static/js/main.js"):
        answer = httpx.get(site.url + path, headers={"Accept": "text/html"})
        assert (answer.status_code, answer.json()["error"]) == (404, f"There is nothing at {path}.")


def test_it_is_hashed_and_good_until_it_is_replaced_or_its_attempt_is_over(site):
    def is_good(attempt, token):
        path = f"/api/v1/attempts/{attempt.uuid}/requests"
        return {200: True, 401: False}[status(site.url, token, "POST", path)]

    first, spec = site.start()
    stored = b"".join(path.read_bytes() for path in site.store.home.root.glob("catalog.db*"))
    assert (first.uuid.encode() in stored, spec.token.encode() in stored) == (True, False)
    assert is_good(first, spec.token)
    again = tokens.issue(site.store, first)
    assert (is_good(first, spec.token), is_good(first, again)) == (False, True)
    second, spec = site.start(spec.trial_id)
    assert (is_good(first, again), is_good(second, spec.token)) == (False, True)
    site.store.attempts.end(second, Outcome.COMPLETED, State.COMPLETED)
    assert not is_good(second, spec.token)


def test_another_trial_is_reached_only_by_naming_its_checkpoint_and_only_to_read(site, tmp_path):
    source, reader = (arrive(site.start()[1], tmp_path / "node") for _ in range(2))
    splits = {"train": records.Split([1, 2])}
    writing, reading = open_link(source), open_link(reader)
    writing.append(records.Splits(splits, automatic=True))
    folder = writing.begin_checkpoint()
    writing.commit_checkpoint(folder, 1, 1.0, {"by": "the source"})
    assert writing.automatic_splits(source.trial_id) == splits

    with pytest.raises(errors.ForbiddenException, match="splits"):
        reading.automatic_splits(source.trial_id)
    assert "the source" in (reading.checkpoint_folder(folder.name) / "metadata.json").read_text()
    assert reading.automatic_splits(source.trial_id) == splits
    with pytest.raises(errors.ForbiddenException, match="only its own"):
        reading.delete_checkpoint(folder.name)
    reading.append(records.CheckpointUnwanted(folder.name))
    nodes.depart(reader)
    assert len(site.store.checkpoints.of_trial(source.trial_id)) == 1

    writing.delete_checkpoint(folder.name)
    assert site.store.checkpoints.of_trial(source.trial_id) == []
    nodes.depart(source)


def test_a_node_can_record_only_new_checkpoints_in_its_experiments_storage(site, tmp_path):
    other = arrive(site.start()[1], tmp_path / "node")
    link = open_link(other)
    folder = link.begin_checkpoint()
    link.commit_checkpoint(folder, 1, 1.0, {})
    nodes.depart(other)
    taken = folder.name
    before = site.store.checkpoints.get(taken)
    where = {"bucket": "mine", "prefix": "runs", "endpoint_url": f"http://127.0.0.1:{free_port()}"}
    storage, new = Address.of_setting({"type": "s3", **where}).location, str(uuid.uuid4())
    for record, refusal in [
        (records.CheckpointBegun(new, f"{storage}/../{new}"), "not in its experiment's storage"),
        (records.CheckpointBegun(new, str(tmp_path)), "not in its experiment's storage"),
        (records.CheckpointBegun("..", f"{storage}/.."), "is not the UUID"),
        (records.CheckpointBegun(taken, f"{storage}/{taken}"), "already"),
        (records.CheckpointSaved(taken, 9, 9.0, {}, {}), "has not begun"),
    ]:
        spec = arrive(site.start(site.new_trial(storage))[1], tmp_path / "node")
        open_link(spec).append(record)
        with pytest.raises(errors.UndeterredError, match=refusal):
            nodes.depart(spec)
    assert site.store.checkpoints.get(taken) == before
