import argparse
import collections
import dataclasses
import logging
import math
import os
import pathlib
import pickle
import pwd
import random
import shutil
import signal
import socket
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_until

import undeterred
from undeterred import client
from undeterred.catalog.attempts.attempts import Attempts
from undeterred.errors import NotFoundException, UndeterredError
from undeterred.journal import files, records
from undeterred.system import processes


def begin(*arguments, **options):
    return undeterred.init(*arguments, capture=False, **options)


def points(run, name, group=None):
    series = client.get_trial(run.id).series(name, group)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))


def test_a_run_is_an_experiment_with_its_names_and_tags():
    with begin("vision", "baseline", tags=["a"], task_type="testing", description="first") as run:
        run.add_tags(["b", "a"])
        run.set_metadata({"dataset": "v3"})
        run.log_split("train", np.arange(3))
        run.log_text("warm-up done")
        assert client.get_trial(run.id).state is client.TrialState.RUNNING
    trial = client.get_trial(run.id)
    assert (run.project, run.name, run.closed) == ("vision", "baseline", True)
    assert (trial.project, trial.name, trial.labels) == ("vision", "baseline", {"a", "b"})
    assert trial.state is client.TrialState.COMPLETED
    assert (trial.metadata, trial.splits()) == ({"dataset": "v3"}, {"train": [0, 1, 2]})
    assert [line.endswith("|| warm-up done\n") for line in trial.logs()] == [True]
    assert trial.get_experiment().description == "first"
    assert [found.id for found in client.find_trials("task_type = 'testing'")] == [run.id]


@dataclasses.dataclass
class Optimizer:
    lr: float = 3e-4
    betas: tuple = (0.9, 0.99)


@dataclasses.dataclass
class Settings:
    layers: int = 2
    augment: bool = True
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)


class AsAClass:
    layers = np.int64(2)
    augment = True
    optimizer = Optimizer()

    def describe(self): ...


NESTED = {"layers": 2, "augment": True, "optimizer": {"lr": 3e-4, "betas": [0.9, 0.99]}}


@pytest.mark.parametrize(
    "holder",
    [
        NESTED,
        Settings(),
        AsAClass,
        AsAClass(),
        argparse.Namespace(
            layers=2, augment=True, optimizer=argparse.Namespace(lr=3e-4, betas=(0.9, 0.99))
        ),
    ],
)
def test_hyperparameters_keep_their_types_and_nesting(holder):
    with begin(hparams=holder) as run:
        run.log_hparams({"decay": None}, section="optimizer")
    stored = client.get_trial(run.id).hparams
    assert stored == {**NESTED, "optimizer": {**NESTED["optimizer"], "decay": None}}
    assert [type(stored[name]) for name in ("layers", "augment")] == [int, bool]


def test_scalars_come_from_python_numpy_and_tensors():
    values = {
        "int": 3,
        "bool": True,
        "grad/norm": np.float32(0.1),
        "array": np.array([2.5]),
        "tensor": torch.ones((), requires_grad=True) * 0.5,
        "half": torch.tensor([1.5], dtype=torch.bfloat16),
    }
    with begin() as run:
        run.log(values, step=np.int64(7))
    expected = [3.0, 1.0, float(np.float32(0.1)), 2.5, 0.5, 1.5]
    assert [points(run, name) for name in values] == [[(7, value)] for value in expected]


@pytest.mark.parametrize("bad", ["0.5", {}, np.ones(2), torch.ones(2)])
def test_a_call_with_one_bad_value_logs_nothing_and_takes_no_step(bad):
    with begin() as run:
        with pytest.raises(TypeError, match="'bad' must be one number"):
            run.log({"good": 1.0, "bad": bad})
        run.log({"good": 2.0})
    assert points(run, "good") == [(0, 2.0)]


def test_the_default_step_advances_and_an_explicit_zero_is_zero():
    with begin() as run:
        assert run.last_step is None
        for step in (None, None, 10, None, 0):
            run.log({"loss": 1.0}, step=step)
        run.log({"loss": 1.0}, group="validation")
        assert run.last_step == 11
    assert [step for step, _ in points(run, "loss", "training")] == [0, 1, 10, 11, 0]
    assert points(run, "loss", "validation") == [(0, 1.0)]


@pytest.mark.parametrize("way", ["id", "name", True])
def test_a_continued_run_keeps_everything_and_shifts_nothing(way):
    with begin("p", "long", hparams={"lr": 1, "epochs": 1}, tags="a") as first:
        first.log({"loss": 2.0}, step=100)
    with begin("other", "long"), begin("p", "short"):
        pass
    resume = {"id": first.id, "name": "long"}.get(way, True)
    name = "long" if way is True else None
    later = {"lr": 1, "epochs": 1} if way is True else {"epochs": 2}
    with begin("p", name, resume=resume, hparams=later, tags="b") as run:
        assert run.hparams == {"lr": 1, **later}
        assert (run.id, run.name, run.last_step) == (first.id, "long", 100)
        run.log({"loss": 1.5})
        run.log({"loss": 1.0}, step=105)
    assert points(run, "loss") == [(100, 2.0), (101, 1.5), (105, 1.0)]
    trial = client.get_trial(run.id)
    assert (trial.hparams, trial.labels) == ({"lr": 1, "epochs": 1}, {"a", "b"})
    assert trial.attempts[1].hparams == later


def test_a_continued_run_keeps_its_type_and_says_so(caplog):
    with begin(task_type="testing") as first:
        pass
    for task_type in ("testing", "inference"):
        begin(resume=first.id, task_type=task_type).close()
    assert caplog.messages == [f"This is trial {first.id}, so init ignores: task_type."]


def test_a_name_that_is_used_again_starts_a_new_run():
    with begin("p", "same", resume=True) as first:
        first.log({"loss": 1.0})
    with begin("p", "same") as second:
        second.log({"loss": 2.0})
    assert [points(run, "loss") for run in (first, second)] == [[(0, 1.0)], [(0, 2.0)]]


def test_only_a_run_that_exists_and_has_ended_can_be_continued():
    with pytest.raises(NotFoundException, match="no trial 9"):
        begin(resume=9)
    with pytest.raises(NotFoundException, match="no run named 'x' in project 'p'"):
        begin("p", resume="x")
    with begin() as run:
        with pytest.raises(UndeterredError, match="still running"):
            begin(resume=run.id)
        run.log({"loss": 1.0})
    assert points(run, "loss") == [(0, 1.0)]
    assert len(client.list_experiments()) == 1


def test_a_continued_run_names_what_it_ignores_and_counts_its_seconds_on(caplog):
    with begin(None, "first", resume=None, tags=None) as first:
        first.log({"loss": 1.0}, step=3)
        first.log({"cpu/percent": 1.0}, step=500, group="system")
    options = {"resume": np.int64(first.id), "capture": {"git": False, "packages": False}}
    with undeterred.init("other", "first", description="new", **options) as run:
        assert (run.project, run.last_step) == (None, 3)
    assert caplog.messages == ["This is trial 1, so init ignores: project, description."]
    assert min(step for step, _ in points(run, "cpu/percent")) == 500


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere host names are not compared.")
@pytest.mark.parametrize("was_signalled", [True, False])
def test_a_job_that_is_requeued_under_another_host_name_can_continue(monkeypatch, was_signalled):
    with monkeypatch.context() as earlier:
        earlier.setattr(socket, "gethostname", lambda: "earlier")
        earlier.setattr(processes, "_BOOT", "another")
        first = begin(resume=True)
        first.log({"loss": 1.0})
    if was_signalled:
        first._recorder.append(records.Ended(0.0, records.Outcome.KILLED, "Stopped by SIGTERM."))
    else:
        with pytest.raises(UndeterredError, match=r"on earlier.*resume=1"):
            begin(resume=True)
    with begin(resume=was_signalled or 1) as run:
        run.log({"loss": 2.0})
    first.close()
    assert points(first, "loss") == [(0, 1.0), (1, 2.0)]
    assert client.get_trial(1).state is client.TrialState.COMPLETED


def test_a_user_without_a_name_can_track(monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    begin("new").close()
    assert len(client.find_trials(f"user = '{os.getuid()}'")) == 1


def test_mistaken_calls_are_named_and_odd_values_are_kept(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    odd = {"sizes": collections.UserList([1, 2]), "data": pathlib.Path(os.fsdecode(b"\xff"))}
    with begin(hparams=odd) as run:
        with pytest.raises(TypeError, match="log takes a dict"):
            run.log("loss", 1)
        with pytest.raises(TypeError, match="close takes the exception"):
            run.close(1)
        run.log_text("using hf_0123456789")
    trial = client.get_trial(run.id)
    assert (trial.state.name, trial.hparams) == ("COMPLETED", {"sizes": [1, 2], "data": "\\udcff"})
    assert "".join(trial.logs()).endswith("using ********\n")


def test_every_float_comes_back_bit_for_bit_and_in_order(monkeypatch):
    monkeypatch.setattr(files, "ROTATE_BYTES", 300)
    specials = st.sampled_from([math.nan, math.inf, -math.inf, -0.0])
    call = st.dictionaries(st.sampled_from("abc"), st.floats() | specials, min_size=1)

    @given(st.lists(st.tuples(call, st.integers(-(2**62), 2**62)), min_size=1))
    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    def check(calls):
        with begin() as run:
            for values, step in calls:
                run.log(values, step=step)
        trial = client.get_trial(run.id)
        for name in {name for values, _ in calls for name in values}:
            steps, values = zip(*[(s, v[name]) for v, s in calls if name in v], strict=True)
            series = trial.series(name)
            assert series.step.tolist() == list(steps)
            assert series.value.tobytes() == np.array(values).tobytes()

    check()


def test_tracking_leaves_the_random_generators_and_the_folder_alone(tmp_path, monkeypatch):
    def states():
        return (
            random.getstate(),
            pickle.dumps(np.random.get_state()),
            torch.get_rng_state().tolist(),
        )

    monkeypatch.chdir(tmp_path)
    before = states()
    with undeterred.init("p", hparams={"a": 1}) as run:
        run.log({"loss": 1.0})
        run.log_image("samples", "first", np.zeros((4, 4)))
        run.log_artifact("vocab", {"a": 1})
    assert states() == before
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_threads_share_a_run_and_its_default_steps():
    with begin() as run:

        def work():
            for _ in range(500):
                run.log({"loss": 1.0})

        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(step for step, _ in points(run, "loss")) == list(range(4000))


@pytest.mark.timeout(method="thread")  # The other method needs the timer that this test sets.
def test_a_signal_handler_may_log_in_the_middle_of_a_call():
    handled = []

    def handler(*_):
        handled.append(None)
        run.log({"interrupt": 1.0}, step=0)

    calls = 0
    previous = signal.signal(signal.SIGALRM, handler)
    with begin() as run:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            while len(handled) < 100:
                run.log({"loss": 1.0}, step=calls)
                calls += 1
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
    assert (len(points(run, "loss")), len(points(run, "interrupt"))) == (calls, len(handled))


def test_ctrl_c_waits_until_a_run_has_begun_or_ended(monkeypatch):
    def interrupted(method):
        def call(*arguments, **options):
            signal.raise_signal(signal.SIGINT)
            return method(*arguments, **options)

        return call

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("start", "end_script"):
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            patches.setattr(Attempts, name, interrupted(getattr(Attempts, name)))
            begin().close()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert [trial.state.name for trial in client.find_trials()] == ["CANCELED", "COMPLETED"]


def test_a_copy_writes_to_the_same_trial_on_rank_0_alone_and_never_ends_it(monkeypatch):
    with begin("p", "original") as run:
        run.log({"loss": 1.0}, step=4)
        with pickle.loads(pickle.dumps(run)) as copy:
            copy.log({"loss": 2.0})
            monkeypatch.setenv("RANK", "1")
            copy.log({"loss": 3.0})
        assert (copy.id, copy.name) == (run.id, "original")
        assert client.get_trial(run.id).state is client.TrialState.RUNNING
    assert sorted(points(run, "loss")) == [(4, 1.0), (5, 2.0)]


@pytest.mark.parametrize(
    ("variables", "writes"),
    [
        ({"RANK": "0", "LOCAL_RANK": "0"}, True),
        ({"RANK": "2", "LOCAL_RANK": "0"}, False),
        ({"LOCAL_RANK": "0", "NODE_RANK": "1"}, False),
        ({"SLURM_PROCID": "3"}, True),
        ({"SLURM_PROCID": "3", "MASTER_ADDR": "127.0.0.1"}, False),
    ],
)
def test_only_rank_0_makes_a_run(monkeypatch, variables, writes):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with begin() as run:
        run.log({"loss": 1.0})
        run.log_artifact("vocab", {"a": 1})
    assert len(client.list_experiments()) == writes


def test_what_is_logged_after_the_end_is_kept():
    with begin() as run:
        pass
    run.log({"accuracy": 0.5})
    assert points(run, "accuracy") == [(0, 0.5)]
    assert client.get_trial(run.id).state is client.TrialState.COMPLETED


def test_a_store_that_breaks_warns_once_and_stops_nothing(home, caplog):
    with begin() as run:
        shutil.rmtree(home)
        home.write_text("in the way")
        for _ in range(3):
            run.log({"loss": 1.0})
            run.log_artifact("vocab", {"a": 1})
    with begin() as never_opened:
        never_opened.log({"loss": 1.0})
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert len(warnings) == 2
    assert all("not being tracked" in text and str(home) in text for text in warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hparams": 3}, "not as int"),
        ({"tags": [1]}, "tags must be text"),
        ({"name": 5}, "name must be text"),
        ({"resume": 1.5}, "resume takes"),
        ({"output_uri": "s3://key:secret@bucket"}, "begins s3:// cannot hold a login"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_run(options, message):
    with pytest.raises((TypeError, UndeterredError), match=message):
        begin(**options)
    assert client.list_experiments() == []


def test_a_long_run_ingests_its_own_journal_as_it_goes(home):
    with begin() as run:
        run.log({"loss": 1.0})
        (first,) = (home / "journals").iterdir()
        run.log_text("x" * files.ROTATE_BYTES)
        run.log({"loss": 2.0})
        wait_until(lambda: not first.exists())
    assert list((home / "journals").iterdir()) == []
    assert points(run, "loss") == [(0, 1.0), (1, 2.0)]


def test_a_trial_with_ten_thousand_names_stays_usable():
    names = [f"layer{index}/norm" for index in range(10_000)]
    with begin() as run:
        run.log(dict.fromkeys(names, 1.0))
        run.log({name: float(index) for index, name in enumerate(names)})
    trial = client.get_trial(run.id)
    assert [name for _, name in trial.series_names()] == names
    assert points(run, "layer9999/norm") == [(0, 1.0), (1, 9999.0)]
    assert trial.summary_metrics["avg_metrics"]["layer77/norm"]["max"] == 77
    assert len(client.find_trials("training.layer77/norm = 77")) == 1


class Elsewhere(torch.Tensor):
    """Stands in for a tensor on an accelerator, which it would be a fault to wait for."""

    device = torch.device("mps")

    def item(self):
        raise AssertionError("Logging waited for the device.")


@pytest.mark.parametrize("device", ["stand-in", "cuda"])
def test_values_on_a_device_are_queued_as_they_were(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    total = torch.zeros(()).cuda() if device == "cuda" else torch.zeros(()).as_subclass(Elsewhere)
    with begin() as run:
        for _ in range(3):
            total += 1
            run.log({"total": total, "lr": 0.1})
        assert len(points(run, "lr")) == 3
    assert points(run, "total") == [(0, 1.0), (1, 2.0), (2, 3.0)]
