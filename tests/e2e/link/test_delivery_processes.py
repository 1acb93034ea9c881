"""Real scripts, signals and outages."""

import json
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from server_support import Server
from support import undeterred, wait_until

from undeterred.catalog import schema as t
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.storage import snapshot
from undeterred.system.home import Home


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def store(server):
    return Store(Home(server.home))


@pytest.fixture
def start(server, project, monkeypatch):
    monkeypatch.setenv("UNDETERRED_URL", server.url)
    monkeypatch.setenv("UNDETERRED_TOKEN", server.token)
    started = []

    def start(code, *arguments):
        imports = "import os, signal, sys, undeterred\n"
        script = project.write("script.py", imports + textwrap.dedent(code))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, script, *arguments]
        started.append(subprocess.Popen(command, text=True, cwd=project.folder, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
    if server.process.poll() is not None:
        server.start()


def trial_named(store, name):
    store.refresh()
    (experiment,) = (e for e in store.catalog.experiments() if e.name == name)
    return store.catalog.trials(experiment.id)[0]


def values(store, trial, name="loss"):
    return store.results.series(trial.id, "training", name).value.tolist()


def spooled(home):
    return [p.name for p in home.rglob("*") if p.is_file() and p.name != "sync.lock"]


def test_runs_outlast_a_server_that_is_killed(server, store, start, home, monkeypatch):
    lasting = start("""
        with undeterred.init(name="lasting", capture=False) as run:
            for line in sys.stdin:
                for _ in range(1000):
                    run.log({"loss": int(line)})
                print(run.id, flush=True)
    """)

    def train(value):
        print(value, file=lasting.stdin, flush=True)
        return int(lasting.stdout.readline())

    trial_id = train(0)
    wait_until(lambda: store.results.series_names(trial_id))
    train(1)
    server.stop()
    train(2)
    with store.database.writing() as connection:
        connection.execute(t.leases.update().where(t.leases.c.expires > 0).values(expires=1))
    assert trial_named(store, "lasting").state is State.RUNNING

    unseen = start("""
        from undeterred.link.http import upload
        upload.FLUSH_SECONDS = 0.1
        with undeterred.core.init() as context:
            context.run.log({"loss": 1})
            context.run.log_artifact("vocab", b"words")
            with context.checkpoint.store_path() as (folder, _):
                (folder / "weights").write_text("weights")
    """)
    _, said = unseen.communicate()
    assert unseen.returncode == 0
    assert (said.count("Training goes on"), said.count("`undeterred sync`")) == (1, 1), said
    with monkeypatch.context() as unset:
        unset.delenv("UNDETERRED_URL")
        listed = undeterred("sync", "--json", check=False)
    assert (listed.returncode, json.loads(listed.stdout)) == (1, [{"url": server.url, "runs": 1}])

    restarted = time.time()
    server.start()
    assert trial_named(store, "lasting").state is State.RUNNING
    train(3)
    assert "(script): " in undeterred("sync").stdout
    lasting.communicate()
    trial = trial_named(store, "lasting")
    assert trial.state is State.COMPLETED
    assert values(store, trial) == [value for value in range(4) for _ in range(1000)]

    late = trial_named(store, "script")
    assert (late.state, values(store, late)) == (State.COMPLETED, [1])
    assert late.created < late.ended < restarted
    (checkpoint,) = store.checkpoints.of_trial(late.id)
    assert (store.home.locate(checkpoint.location) / "weights").read_text() == "weights"
    (vocab,) = store.home.locate(store.artifacts.find(late.id, "vocab").location).iterdir()
    assert vocab.read_bytes() == b"words"
    assert spooled(home) == []


@pytest.mark.parametrize(
    ("ending", "status", "state", "error"),
    [
        ("pass", 0, State.COMPLETED, None),
        ("run.close(); run.log({'late': 1})", 0, State.COMPLETED, None),
        ("1 / 0", 1, State.ERROR, "ZeroDivisionError"),
        ("sys.exit(0)", 0, State.COMPLETED, None),
        ("sys.exit(3)", 3, State.ERROR, "SystemExit: 3"),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM, State.CANCELED, "SIGTERM"),
    ],
)
def test_the_final_state_is_true(store, start, home, ending, status, state, error):
    script = start(f"""
        run = undeterred.init(name={ending!r})
        run.log({{"loss": 1}})
        print("hello")
        {ending}
    """)
    _, said = script.communicate()
    assert script.returncode == status
    assert ending == "1 / 0" or not said
    trial = trial_named(store, ending)
    assert (trial.state, values(store, trial)) == (state, [1])
    (attempt,) = store.attempts.of_trial(trial.id)
    assert error in attempt.error if error else attempt.error is None
    assert not list(home.rglob("*.journal"))


def test_a_new_run_delivers_for_a_killed_one_and_for_its_own_copies(store, start):
    killed = start("""
        undeterred.init(name="killed", capture=False).log({"loss": 1})
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    killed.communicate()
    forking = start("""
        import multiprocessing
        fork = multiprocessing.get_context("fork")
        closed = fork.Event()
        with undeterred.init(name="forking", capture=False) as run:
            early = fork.Process(target=run.log, args=[{"loss": 1}])
            late = fork.Process(target=lambda: closed.wait() and run.log({"loss": 2}))
            early.start(), late.start(), early.join()
        closed.set()
        late.join()
    """)
    assert forking.communicate() == ("", "")
    trial = trial_named(store, "forking")
    assert (trial.state, values(store, trial)) == (State.COMPLETED, [1, 2])
    trial = trial_named(store, "killed")
    assert (trial.state, values(store, trial)) == (State.ERROR, [1])


def test_a_task_and_a_lightning_logger_write_to_the_server(store, start):
    script = start("""
        from undeterred.clearml import Task
        from undeterred.lightning import Logger

        task = Task.init("project", "task")
        task.get_logger().report_scalar("title", "series", 1, iteration=0)
        task.close()
        Logger("project", "logger").log_metrics({"loss": 2}, step=0)
    """)
    _, said = script.communicate()
    assert script.returncode == 0, said
    task, logger = trial_named(store, "task"), trial_named(store, "logger")
    assert (task.state, values(store, task, "title/series")) == (State.COMPLETED, [1])
    assert (logger.state, values(store, logger)) == (State.COMPLETED, [2])


def test_a_pytorch_script_sends_its_code_and_resumes_from_the_server(store, start):
    code = """
        import torch
        from undeterred import pytorch

        class Trial(pytorch.PyTorchTrial):
            def __init__(self, context):
                self.context = context
                self.model = context.wrap_model(torch.nn.Linear(1, 1))
                descent = torch.optim.SGD(self.model.parameters(), 0.1)
                self.optimizer = context.wrap_optimizer(descent)

            def train_batch(self, batch, epoch_idx, batch_idx):
                loss = self.model(batch).square().mean()
                self.context.backward(loss)
                self.context.step_optimizer(self.optimizer)
                return {"loss": loss}

            def evaluate_batch(self, batch):
                return {"loss": self.model(batch).square().mean()}

            def build_training_data_loader(self):
                return pytorch.DataLoader(torch.ones(8, 1), batch_size=2)

            build_validation_data_loader = build_training_data_loader

        def fit(name, batches, checkpoint=None):
            with pytorch.init(exp_conf={"name": name, "searcher": {"metric": "loss"}}) as context:
                trainer = pytorch.Trainer(Trial(context), context)
                trainer.fit(max_length=pytorch.Batch(batches), latest_checkpoint=checkpoint)
            return context._core._attempt.link._files._spool.read("latest", str)

        fit("resumed", 6, fit("fitted", 4))
    """
    script = start(code)
    _, said = script.communicate()
    assert script.returncode == 0, said
    fitted, resumed = trial_named(store, "fitted"), trial_named(store, "resumed")
    assert store.results.series(resumed.id, "training", "loss").step.tolist() == [5, 6]
    assert "code/script.py" in store.checkpoints.of_trial(fitted.id)[0].files
    name = store.catalog.experiment(fitted.experiment_id).snapshot
    assert list(dict(snapshot.read(store.home, name, bool))) == ["script.py"]


def test_a_hundred_clients_at_once_lose_nothing(store, start, home):
    script = start("""
        import multiprocessing, time
        undeterred.init(name="first", capture=False).close()  # So that the forks import nothing.
        fork = multiprocessing.get_context("fork")
        together = fork.Barrier(100)

        def client(number):
            with undeterred.init(name=f"client {number}", capture=False) as run:
                together.wait()
                for step in range(300):
                    run.log({"loss": 1000 * number + step})
                    time.sleep(0.01)

        clients = [fork.Process(target=client, args=[number]) for number in range(100)]
        for each in clients:
            each.start()
        for each in clients:
            each.join()
    """)
    _, said = script.communicate()
    assert "Traceback" not in said, said
    store.refresh()
    clients = [e for e in store.catalog.experiments() if e.name.startswith("client ")]
    assert len(clients) == 100
    for experiment in clients:
        (trial,) = store.catalog.trials(experiment.id)
        first = 1000 * int(experiment.name.split()[1])
        assert (trial.state, values(store, trial)) == (
            State.COMPLETED,
            [*range(first, first + 300)],
        )
    assert spooled(home) == []


def test_a_sequence_of_runs_keeps_few_files_and_one_opens_again(store, start):
    pytest.importorskip("gevent")
    script = start("""
        from gevent import monkey
        monkey.patch_all()
        runs, files = [], []
        for n in range(8):
            runs.append(undeterred.init(name=f"turn{n}", capture=False))
            runs[-1].log({"loss": n})
            files.append(len(os.listdir("/dev/fd")))
        assert files[-1] <= files[1] + 2, files
        runs[0].log({"loss": 9})
        1 / 0
    """)
    assert "ZeroDivisionError" in script.communicate()[1]
    trials = [trial_named(store, f"turn{n}") for n in range(8)]
    assert [trial.state for trial in trials] == [State.ERROR, *[State.COMPLETED] * 6, State.ERROR]
    assert values(store, trials[0]) == [0, 9]


def test_a_task_that_turns_out_to_be_a_rank_takes_its_trial_back(store, start):
    script = start("""
        os.environ["SLURM_PROCID"] = "1"
        run = undeterred.init(name="rank 1")
        assert run.id
        import torch.distributed
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
        run.log({"loss": 1})
        assert run.id == 0
    """)
    assert (script.communicate()[1], script.returncode) == ("", 0)
    assert "rank 1" not in [experiment.name for experiment in store.catalog.experiments()]
