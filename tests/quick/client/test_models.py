from pathlib import Path

import pytest
from recording import open_trial, record_scores, uuid_at

from undeterred import client
from undeterred.client import ModelSortBy, OrderBy
from undeterred.errors import CheckpointNotFound, NotFoundException, UndeterredError


def names(found):
    return [one.name for one in found]


def test_versions_count_up_and_a_number_is_never_reused(tmp_path):
    record_scores([3, 2, 1])
    model = client.create_model("net")
    assert model.get_version() is None
    model.register_version(uuid_at(1, 1), comment="first").set_notes("noisy")
    model.register_version(uuid_at(1, 2)).delete()
    model.register_version(uuid_at(1, 3)).set_name("best")
    assert [version.model_version for version in model.list_versions()] == [3, 1]
    first, latest = model.list_versions(OrderBy.ASC)
    assert (first.comment, first.notes, latest.name) == ("first", "noisy", "best")
    folder = client.get_model("net").get_version().checkpoint.download(tmp_path / "copy")
    assert Path(folder, "weights").read_text() == "step 3"
    with pytest.raises(NotFoundException, match="'net' has no version 2"):
        model.get_version(2)


def test_only_a_whole_checkpoint_is_registered_and_not_in_an_archived_model(home):
    record_scores([1, 2, 3])
    deleted, damaged, whole = (uuid_at(1, step) for step in (1, 2, 3))
    client.get_checkpoint(deleted).delete()
    (home / "checkpoints" / damaged / "weights").unlink()
    model = client.create_model("net")
    for uuid in (deleted, damaged, "unknown"):
        with pytest.raises(CheckpointNotFound, match=uuid):
            model.register_version(uuid)
    model.archive()
    with pytest.raises(UndeterredError, match="archived"):
        model.register_version(whole)
    model.unarchive()
    assert model.register_version(whole).model_version == 1


def test_a_version_has_the_metrics_of_the_trials_that_used_it():
    record_scores([1])
    version = client.create_model("net").register_version(uuid_at(1, 1))
    with open_trial() as context:
        context.experimental.report_task_using_model_version(version)
        context.train.report_metrics("inference", 1, {"accuracy": 0.5})
    assert [report.metrics for report in version.iter_metrics()] == [{"accuracy": 0.5}]


def test_models_are_edited_found_and_sorted():
    client.create_workspace("lab")
    zebra = client.create_model("Zebra", "stripes", {"a": 1, "b": 2})
    ant = client.create_model("Ant")
    zebra.set_labels(["rare", "animal"])
    ant.set_labels(["animal"])
    ant.set_description("small")
    ant.move_to_workspace("lab")
    zebra.add_metadata({"c": 3})
    zebra.remove_metadata("a")
    assert client.get_model(zebra.model_id).metadata == {"b": 2, "c": 3}
    assert client.get_model_labels() == ["animal", "rare"]
    assert names(client.list_models()) == ["Ant", "Zebra"]
    assert names(client.list_models(ModelSortBy.LAST_UPDATED_TIME, OrderBy.DESC))[0] == "Zebra"
    assert names(client.list_models(name="zeb")) == ["Zebra"]
    assert names(client.list_models(description="SMALL")) == ["Ant"]
    assert names(client.list_models(workspace_names=["lab"])) == ["Ant"]
    assert names(client.list_models(workspace_ids=[1])) == ["Zebra"]
    with pytest.raises(UndeterredError, match="holds the model 'Ant'"):
        client.delete_workspace("lab")


@pytest.mark.parametrize(("name", "reason"), [("net", "already"), ("7", "an id"), ("", "blank")])
def test_a_name_must_tell_a_model_apart(name, reason):
    client.create_model("net")
    with pytest.raises(UndeterredError, match=reason):
        client.create_model(name)
