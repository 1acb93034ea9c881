import http.server
import json
import math
import subprocess
import threading

import pytest
from support import COMMAND

from undeterred import Callback, client
from undeterred.callbacks import EarlyStopping, Webhook
from undeterred.harness.noop import NoOpController


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.headers["Content-Type"] == "application/json"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.messages.append(json.loads(body, parse_constant=pytest.fail))
        if self.server.status is None:
            self.rfile.read()  # Until the client gives up.
            return
        self.send_response(self.server.status)
        self.send_header("Location", self.path)
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.messages, listening.status = [], 200
        listening.url = f"http://127.0.0.1:{listening.server_port}/s3cret"
        monkeypatch.setenv("HOOK_URL", listening.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield listening
        listening.shutdown()


def test_a_finish_is_posted_once_and_a_pause_is_not(fit_no_op, server):
    class Pause(Callback):
        def on_validate_metrics(self, trainer, metrics):
            metrics |= {"spread": math.nan, "per_class": [1, 2]}
            spec = trainer.context._core._attempt.link.spec
            spec.folder.mkdir(parents=True, exist_ok=True)
            spec.preemption_flag.touch()

    paused = fit_no_op(Pause(), Webhook(server.url))
    (checkpoint,) = paused.list_checkpoints()
    assert (checkpoint.metadata["steps_completed"], server.messages) == (10, [])

    try:
        raise KeyError("This is not the trial's error.")
    except KeyError:
        options = {"start": checkpoint.uuid, "validation_period": None}
        fit_no_op(Pause(), Webhook(server.url), config={"name": "<!channel> & co"}, **options)
    assert server.messages == [
        {
            "text": "Trial 2 of experiment 2 (&lt;!channel&gt; &amp; co) finished at step 30.",
            "event": "finished",
            "name": "<!channel> & co",
            "experiment_id": 2,
            "trial_id": 2,
            "step": 30,
            "validation": {"validation_error": pytest.approx(0.9**3), "spread": None},
            "error": None,
        }
    ]


def test_an_early_stop_is_a_finish_and_events_filter(fit_no_op, server):
    for events in ("failed", ["finished"]):
        stopping = EarlyStopping(patience=1, smaller_is_better=False)
        fit_no_op(stopping, Webhook(url_variable="HOOK_URL", events=events))
    assert [(m["trial_id"], m["event"], m["step"]) for m in server.messages] == [
        (2, "finished", 20)
    ]


def test_a_failed_set_up_is_posted_and_ctrl_c_is_not(fit_no_op, server):
    for error in (KeyboardInterrupt(), OSError(f"No data at {server.url}")):

        class Broken(NoOpController):
            def __init__(self, *_, error=error):
                raise error

        with pytest.raises(type(error)):
            fit_no_op(Webhook(server.url), controller=Broken)
    (message,) = server.messages
    assert (message["event"], message["error"]) == ("failed", "OSError: No data at ********")


@pytest.mark.parametrize(
    "status, variable, warning",
    [
        (500, "HOOK_URL", "not delivered: HTTP status 500"),
        (302, "HOOK_URL", "not delivered: HTTP status 302"),
        (None, "HOOK_URL", "not delivered: TimeoutError"),
        (200, "NO_SUCH_VARIABLE", "NO_SUCH_VARIABLE holds no http(s) URL"),
    ],
)
def test_its_own_failure_only_warns(fit_no_op, server, caplog, status, variable, warning):
    server.status = status
    trial = fit_no_op(Webhook(url_variable=variable, timeout=60 if status else 0.05))
    assert trial.state.name == "COMPLETED"
    assert warning in caplog.text
    assert "s3cret" not in caplog.text


def test_each_way_for_a_managed_trial_to_end(project, server):
    project.write(
        "fates.py",
        """
        from undeterred.callbacks import NonFiniteGuard, Webhook
        from undeterred.harness.noop import NoOpController, NoOpTrial

        ERRORS = {3: "broken", 4: "hopeless"}

        class Controller(NoOpController):
            def _metric(self):
                if (trial := self.context.get_trial_id()) in ERRORS:
                    raise RuntimeError(ERRORS[trial])
                return {1: 0.1, 2: 0.9, 5: float("nan")}[trial]

        class Trial(NoOpTrial):
            trial_controller_class = Controller

            def build_callbacks(self):
                return {"guard": NonFiniteGuard(), "hook": Webhook(url_variable="HOOK_URL")}
        """,
    )
    searcher = {"name": "async_halving", "max_length": None, "time_metric": "batches"}
    searcher |= {"max_time": 30, "num_rungs": 2, "divisor": 3}
    project.run(
        entrypoint="fates:Trial",
        searcher={**searcher, "max_trials": 5, "max_concurrent_trials": 1},
        max_restarts=1,
        log_policies=[{"pattern": "hopeless", "action": "cancel_retries"}],
    )
    assert [(m["trial_id"], m["event"], m["step"], m["error"]) for m in server.messages] == [
        (1, "finished", 30, None),
        (2, "finished", 10, None),
        (3, "retrying", 0, "RuntimeError: broken"),
        (3, "failed", 0, "RuntimeError: broken"),
        (4, "failed", 0, "RuntimeError: hopeless"),
        (5, "failed", 10, "InvalidExperimentException: Training diverged: loss is nan at step 1."),
    ]
    trials = [client.get_trial(number) for number in range(1, 6)]
    assert [trial.restarts for trial in trials] == [0, 0, 1, 0, 0]
    assert [trial.state.name for trial in trials] == ["COMPLETED"] * 2 + ["ERROR"] * 3


def test_the_message_is_the_supervisors_decision(project, server):
    project.write(
        "fates.py",
        """
        import os, signal
        from undeterred.harness.noop import NoOpController, NoOpTrial

        class Controller(NoOpController):
            def _metric(self):
                trial = self.context.get_trial_id()
                if trial == 1:
                    print("The data is corrupt.")  # Only the log has it, and not the error.
                    raise RuntimeError("broken")
                if trial == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                os.kill(int(os.environ["SUPERVISOR"]), signal.SIGTERM)
                return 1.0

        class Trial(NoOpTrial):
            trial_controller_class = Controller

            def __init__(self, context):
                if context.get_trial_id() == 3:
                    raise KeyError("before any callback")
                super().__init__(context)
        """,
    )
    events = ["retrying", "failed", "paused"]
    config = project.config(
        entrypoint="fates:Trial",
        searcher={"name": "random", "max_trials": 4, "max_concurrent_trials": 1}
        | {"max_length": {"batches": 10**9}},
        max_restarts=1,
        log_policies=[{"pattern": "is corrupt", "action": "cancel_retries"}],
        callbacks=[{"class": "Webhook", "args": {"url_variable": "HOOK_URL", "events": events}}],
    )
    command = ["sh", "-c", 'SUPERVISOR=$$ exec "$@"', "-", *COMMAND, "run", config, project.folder]
    subprocess.run(command, capture_output=True, timeout=170)
    killed = "The process was killed by SIGKILL. It may have run out of memory."
    assert [(m["trial_id"], m["event"], m["error"]) for m in server.messages] == [
        (1, "failed", "RuntimeError: broken"),
        (2, "retrying", killed),
        (2, "failed", killed),
        (3, "retrying", "KeyError: 'before any callback'"),
        (3, "failed", "KeyError: 'before any callback'"),
        (4, "paused", None),
    ]
    assert [client.get_trial(number).restarts for number in range(1, 5)] == [0, 1, 1, 0]
