"""Checkpoints that go straight from a node to a bucket."""

import contextlib

import pytest
from node_support import Site, arrive
from services.s3 import ACCESS_KEY, ONLY_WHAT_IS_GIVEN, SECRET_KEY

from undeterred.catalog.rows import State
from undeterred.journal.records import Outcome
from undeterred.link.base import open_link
from undeterred.link.http import nodes
from undeterred.storage import locations
from undeterred.storage.buckets import keys


def save(link, text):
    folder = link.begin_checkpoint()
    (folder / "weights").write_text(text)
    link.commit_checkpoint(folder, 1, 1.0, {})
    return folder.name


@pytest.mark.cluster
def test_they_are_resumed_from_and_half_of_one_is_removed(s3, tmp_path, monkeypatch):
    with contextlib.closing(Site(tmp_path)) as site:
        store = site.store
        setting = {**s3.setting, "access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
        storage = locations.tried_out(store.home, setting)
        variables = keys.environment(store.home, [storage])
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        first, spec = site.start(site.new_trial(storage))
        spec = arrive(spec, tmp_path / "one")
        link = open_link(spec)
        whole, half = save(link, "whole"), link.begin_checkpoint().name
        s3.client.put_object(Bucket=s3.bucket, Key=f"{s3.prefix}/{half}/weights", Body=b"ha")
        nodes.depart(spec)
        store.attempts.end(first, Outcome.LOST, State.QUEUED)
        assert s3.objects(s3.prefix) == {f"{whole}/weights", f"{whole}/metadata.json"}
        assert list(store.home.root.rglob("weights")) == []

        spec = arrive(site.start(spec.trial_id)[1], tmp_path / "two")
        folder = open_link(spec).checkpoint_folder(spec.latest_checkpoint)
        assert (folder / "weights").read_text() == "whole"
        nodes.depart(spec)

        # A trial of another experiment has no keys, so the server fetches it.
        for name in variables.keys() - ONLY_WHAT_IS_GIVEN.keys():
            monkeypatch.delenv(name)
        spec = arrive(site.start()[1], tmp_path / "two")
        assert (open_link(spec).checkpoint_folder(whole) / "weights").read_text() == "whole"
        nodes.depart(spec)
