"""What holds whatever the scheduler, shown on one that does as the test says."""

import socket
import types

import pytest

from undeterred import client
from undeterred.catalog import schema
from undeterred.catalog.rows import Request, State
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig
from undeterred.errors import UndeterredError
from undeterred.journal.records import Outcome
from undeterred.journal.spec import SPEC_VARIABLE, AttemptSpec, Placement
from undeterred.orchestration import executors
from undeterred.orchestration.executors import messages, node_group
from undeterred.orchestration.executors.agent import Agent
from undeterred.orchestration.executors.cluster import ClusterExecutor, Endpoint
from undeterred.orchestration.executors.provider import AllocationLost, ResourceRequest
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.spec_builder import SpecBuilder
from undeterred.orchestration.supervising.supervisor import supervise

READY = messages.Ready("127.0.0.1", 1, [], 1, (0, 0))


class Pending:
    nodes = 1
    waiting_for = "a node"
    is_released = False

    def send(self, node, message):
        pass

    def receive(self):
        return []

    def release(self):
        self.is_released = True


class Refused(Pending):
    def receive(self):
        raise AllocationLost("Too many jobs.")


class Frozen(Pending):
    """It is granted, and then says nothing."""

    def __init__(self, on_command=lambda command: None):
        self._unsaid = [(0, messages.encode(READY))]
        self._on_command = on_command

    def send(self, node, message):
        self._on_command(messages.decode_command(message))

    def receive(self):
        said, self._unsaid = self._unsaid, []
        return said


class Staffed(Pending):
    def __init__(self):
        self._agent = Agent("127.0.0.1", [], 1, 1)

    def send(self, node, message):
        self._agent.take(message)

    def receive(self):
        return [(0, message) for message in self._agent.step(0)]

    def release(self):
        self._agent.close()


def scheduler(allocate, most=1):
    return lambda request: types.SimpleNamespace(
        shares_disk=True, capacity=lambda: most, allocate=allocate, close=lambda: None
    )


@pytest.fixture
def submit(project):
    def to_a_cluster(**settings):
        client.create_experiment(project.config(**settings), project.folder, paused=True)
        store = Store()
        with store.database.writing() as connection:
            connection.execute(schema.experiments.update().values(executor="scripted"))
        return store

    return to_a_cluster


@pytest.fixture
def supervise_on(monkeypatch):
    def run(allocate, observer=None):
        monkeypatch.setattr(executors, "SCRIPTED", scheduler(allocate), raising=False)
        monkeypatch.setattr(executors, "provider_path", lambda _: f"{executors.__name__}:SCRIPTED")
        return supervise(Store(), 1, observer or Observer())

    return run


def executor_on(store, allocate, most):
    experiment = store.catalog.experiment(1)
    request = ResourceRequest(
        store.home, experiment, ExperimentConfig.model_validate(experiment.config)
    )
    return ClusterExecutor(store, request, scheduler(allocate, most))


def ask_all_at_once(executor, wanted):
    for _ in range(wanted):
        executor.reserve(wanted)
    executor.wait(0, [])


def test_requests_that_are_refused_together_are_tried_again_as_often_as_one_is(submit):
    executor = executor_on(submit(), Refused, most=16)
    for _ in range(11):
        ask_all_at_once(executor, 16)
    with pytest.raises(UndeterredError, match=r"keeps taking machines back.*Too many jobs"):
        executor.reserve(16)
    executor.close()


def test_a_limit_on_jobs_does_not_stop_the_trial_that_has_one(submit):
    first = Frozen()
    granted = iter([first])
    executor = executor_on(submit(), lambda: next(granted, Refused()), most=16)
    ask_all_at_once(executor, 1)
    assert executor.reserve(1)
    for _ in range(30):
        ask_all_at_once(executor, 15)
    assert not first.is_released
    executor.close()


def test_a_node_without_the_data_pauses_a_search_and_fails_no_trial(submit, supervise_on, tmp_path):
    (data := tmp_path / "data").mkdir()
    store = submit(links={"data": str(data)}, searcher={"name": "random", "max_trials": 3})
    data.rmdir()

    complaint = f"cannot start on {socket.gethostname()}: links names {data}, which does not exist"
    with pytest.raises(UndeterredError, match=complaint):
        supervise_on(Staffed)

    assert complaint in store.catalog.experiment(1).error
    assert [(t.state, t.restarts) for t in store.catalog.trials(1)] == [(State.PAUSED, 0)] * 3


def test_killing_ends_an_experiment_whose_node_does_not_answer(submit, supervise_on, monkeypatch):
    store = submit()
    monkeypatch.setattr(node_group, "_KILL_SECONDS", 0)
    node = Frozen(on_command=lambda _: Supervision(store, 1).request(Request.KILL))

    assert supervise_on(lambda: node) is State.CANCELED
    assert node.is_released
    assert [attempt.outcome for attempt in store.attempts.of_trial(1)] == [Outcome.LOST]


@pytest.mark.parametrize(("before", "after"), [("OOM", "OOM"), ("waiting for an old job", None)])
def test_the_reason_for_waiting_is_not_left_behind(submit, supervise_on, before, after):
    store, shown = submit(), []

    class Failing(Observer):
        def notice(self, text):
            shown.append(store.catalog.trial(1).status)
            raise UndeterredError("It cannot go on.")

    for status in (None, before):  # The first supervisor creates the trial.
        Supervision(store, 1).set_status(1, status)
        with pytest.raises(UndeterredError, match="cannot go on"):
            supervise_on(Pending, Failing())

    assert shown == ["waiting for a node"] * 2
    assert store.catalog.trial(1).status == after


def test_a_dead_supervisor_s_reason_for_waiting_goes_with_its_claim(submit):
    store = submit()
    for number, status in enumerate(("waiting for a node", "OOM")):
        Supervision(store, 1).set_status(store.catalog.add_trial(1, number, {}, 0), status)
    store.attempts.release(1, State.PAUSED)
    assert [trial.status for trial in store.catalog.trials(1)] == [None, "OOM"]


def test_a_server_url_at_which_nothing_answers_is_warned_about(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("UNDETERRED_SITE", str(site := tmp_path / "site.yaml"))
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        site.write_text(f"server_url: {url}")
        assert Endpoint(Store().home, "127.0.0.1").url == url
        server.listen()
        assert Endpoint(Store().home, "127.0.0.1").url == url
    (warning,) = caplog.messages
    assert f"Nothing answers at the site's server_url, {url}." in warning


def test_a_configured_number_of_threads_may_name_a_variable(submit, monkeypatch):
    monkeypatch.setenv("CORES", "5")
    store = submit(environment={"environment_variables": ["OMP_NUM_THREADS=$CORES"]})
    experiment = store.catalog.experiment(1)
    config = ExperimentConfig.model_validate(experiment.config)
    search = types.SimpleNamespace(stops_trials=False, milestones=[])
    spec_builder = SpecBuilder(store.home, experiment, config, search, "")
    assert spec_builder.threads(types.SimpleNamespace(on_gpus=False, threads=2)) == 5


@pytest.mark.parametrize("database", ["", "never read"])
def test_a_trial_is_told_that_its_nodes_spool_is_no_store(home, monkeypatch, database):
    pytest.importorskip("psycopg")
    ids = {"experiment_id": 1, "trial_id": 1, "uuid": "u", "number": 1, "seed": 1}
    spec = AttemptSpec(
        **ids,
        home=str(home),
        managed=True,
        hparams={},
        config={},
        snapshot=None,
        server="http://127.0.0.1:1",
        placement=Placement(0, ["127.0.0.1"], [1], (0, 0), "secret"),
    )
    monkeypatch.setenv(SPEC_VARIABLE, str(spec.save()))
    monkeypatch.setenv("UNDETERRED_DATABASE", database)
    with pytest.raises(UndeterredError, match="shares no disk with the store"):
        Store()
