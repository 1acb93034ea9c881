import pytest
from recording import open_trial, record_scores

from undeterred import client
from undeterred.errors import NotFoundException, UndeterredError


def names(found):
    return [one.name for one in found]


def test_edits_are_stored_and_stale_handles_do_not_undo_each_other():
    record_scores([], labels=["old", "kept"])
    one, other = client.get_experiment(1), client.get_experiment(1)
    one.add_label("new")
    other.remove_label("old")
    one.set_name("renamed")
    other.set_description("why")
    one.set_notes("first\nsecond")
    stored = client.get_experiment(1)
    assert (stored.name, stored.description, stored.notes) == ("renamed", "why", "first\nsecond")
    assert stored.labels == one.labels == {"kept", "new"}
    one.set_labels("whole")
    assert one.labels == {"whole"}
    with pytest.raises(UndeterredError, match="not blank"):
        one.set_name(" ")


def test_only_an_experiment_that_has_ended_is_archived():
    with open_trial(), pytest.raises(UndeterredError, match="before it has ended"):
        client.get_experiment(1).archive()
    client.get_experiment(1).archive()
    assert [experiment.archived for experiment in client.list_experiments()] == [True]


def test_an_empty_store_has_the_defaults_and_keeps_them():
    (workspace,) = client.list_workspaces()
    (default,) = workspace.list_projects()
    assert (workspace.id, workspace.name) == (default.id, default.name) == (1, "Uncategorized")
    for change in (
        default.archive,
        lambda: default.set_name("mine"),
        lambda: workspace.delete_project(default.name),
        lambda: client.delete_workspace(workspace.name),
    ):
        with pytest.raises(UndeterredError, match="default"):
            change()


def test_a_config_creates_the_places_that_it_names():
    for place in ({"workspace": "lab", "project": "a"}, {"project": "a"}, {"workspace": "lab"}) * 2:
        record_scores([], **place)
    places = {
        (workspace.name, project.name): [one.id for one in project.list_experiments()]
        for workspace in client.list_workspaces()
        for project in workspace.list_projects()
    }
    assert places == {
        ("Uncategorized", "Uncategorized"): [],
        ("lab", "a"): [1, 4],
        ("Uncategorized", "a"): [2, 5],
        ("lab", "Uncategorized"): [3, 6],
    }


def test_a_project_takes_experiments_until_archived_and_is_deleted_only_empty():
    record_scores([])
    lab = client.create_workspace("lab")
    vision = lab.create_project("vision", "images")
    experiment = client.get_experiment(1)
    vision.archive()
    with pytest.raises(UndeterredError, match="'vision' is archived"):
        experiment.move_to_project("lab", "vision")
    with pytest.raises(UndeterredError, match="'vision' is archived"):
        open_trial(workspace="lab", project="vision")
    vision.unarchive()
    experiment.move_to_project("lab", "vision")
    assert (experiment.workspace_id, experiment.project_id) == (lab.id, vision.id)
    assert client.list_experiments(project_id=1) == []
    with open_trial(workspace="lab", project="vision"):
        vision.reload()
    assert (vision.n_experiments, vision.n_active_experiments) == (2, 1)
    for delete in (lambda: lab.delete_project("vision"), lambda: client.delete_workspace("lab")):
        with pytest.raises(UndeterredError, match="still holds experiments"):
            delete()
    for held in client.list_experiments(project_id=vision.id):
        held.delete()
    client.delete_workspace("lab")
    assert names(client.list_workspaces()) == ["Uncategorized"]
    with pytest.raises(NotFoundException, match="no project"):
        vision.reload()


def test_names_keys_and_notes_are_unique():
    lab = client.create_workspace("lab")
    one, other = lab.create_project("one"), lab.create_project("other")
    one.set_key("ONE")
    one.add_note("plan", "train")
    for repeat in (
        lambda: client.create_workspace("lab"),
        lambda: lab.create_project("one"),
        lambda: other.set_name("one"),
        lambda: other.set_key("ONE"),
        lambda: one.add_note("plan", "again"),
    ):
        with pytest.raises(UndeterredError, match="already"):
            repeat()
    assert lab.get_project("one").notes == [{"name": "plan", "contents": "train"}]
    one.remove_note("plan")
    with pytest.raises(NotFoundException, match="no note 'plan'"):
        one.remove_note("plan")
