import json
import tarfile

import pytest
from support import local_store

from undeterred import client
from undeterred.catalog.rows import Request
from undeterred.catalog.runs.supervision import Supervision
from undeterred.client import ExperimentState, TrialState
from undeterred.errors import InvalidConfigurationException
from undeterred.system.processes import Process


def test_an_experiment_is_created_from_a_dict_with_code_and_a_project(project, tmp_path):
    project.write("model.py", "")
    (tmp_path / "extra.txt").write_text("")
    vision = client.create_workspace("lab").create_project("vision")
    config = json.loads(project.config().read_text())
    experiment = client.create_experiment(
        config, project.folder, [tmp_path / "extra.txt"], vision.id
    )
    assert experiment.wait(0.05) is ExperimentState.COMPLETED
    assert experiment.project_id == vision.id
    with tarfile.open(experiment.download_code(tmp_path)) as code:
        assert sorted(code.getnames()) == ["extra.txt", "model.py"]
    with pytest.raises(InvalidConfigurationException, match="no template base"):
        client.create_experiment(config, template="base")


@pytest.mark.parametrize(
    ("request_", "state"),
    [
        (Request.PAUSE, "RUNNING"),
        (Request.CANCEL, "STOPPING_CANCELED"),
        (Request.KILL, "STOPPING_KILLED"),
    ],
)
def test_a_request_shows_until_the_supervisor_has_carried_it_out(project, request_, state):
    experiment = client.create_experiment(project.config(), paused=True)
    store = local_store()
    store.catalog.claim(1, Process.current())
    store.attempts.start(store.catalog.add_trial(1, 0, {}, 0))
    Supervision(store, 1).request(request_)
    assert [one.id for one in client.list_experiments(states=[ExperimentState[state]])] == [1]
    assert experiment.await_first_trial().state is TrialState[state]
