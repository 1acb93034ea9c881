"""Under a search, a tracked script trains with the trial's values and is ranked by what it logs."""

import argparse
import collections
import dataclasses
import enum
import pathlib
import signal
import sys
import textwrap
import types

import msgspec
import pydantic
import pytest
from support import printed, wait_until

import undeterred
from undeterred import client
from undeterred.clearml import Task
from undeterred.errors import InvalidExperimentException
from undeterred.experimental import core_v2
from undeterred.journal.spec import SPEC_VARIABLE
from undeterred.tracking import scripts, starting, trial_values

VARIED = {"type": "categorical"}


@pytest.fixture
def trial(monkeypatch):
    """Make this process a managed trial with some hyperparameters, and return its values."""
    made, runs = [], []
    opened = starting._Session.open

    def open_and_keep(session, spec):
        runs.append(session._recorder)
        opened(session, spec)

    monkeypatch.setattr(starting._Session, "open", open_and_keep)

    def enter(hparams, **config):
        config = {"hyperparameters": dict.fromkeys(hparams, VARIED), **config}
        spec = scripts.begin({"searcher": {"metric": "loss"}, **config}, hparams)
        spec = msgspec.structs.replace(spec, managed=True)
        monkeypatch.setenv(SPEC_VARIABLE, str(spec.save()))
        made.append(trial_values.of(spec))
        return made[-1]

    yield enter
    for run in runs:
        run.close()
    for values in made:
        values.note_read()  # Or they would be judged as the tests' process exits.


def begin(hparams):
    return undeterred.init(hparams=hparams, capture=False)


class Activation(enum.Enum):
    RELU = "relu"
    GELU = "gelu"


@dataclasses.dataclass
class Optimizer:
    lr: float = 0.5
    betas: tuple = (0.9, 0.99)


@dataclasses.dataclass(frozen=True)
class Frozen:
    lr: float = 0.5
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)


class Model(pydantic.BaseModel, validate_assignment=True):
    lr: float = pydantic.Field(0.5, lt=1)


class Plain:
    lr = 0.5


def test_the_values_go_into_any_holder(trial):
    trial({"lr": 0.01})
    slotted = type("S", (), {"__slots__": ("lr",)})()
    slotted.lr = 0.5
    holders = [argparse.Namespace(lr=0.5), Optimizer(), Model(), Plain(), type("C", (Plain,), {})]
    for holder in (*holders, slotted):
        begin(holder).close()
        assert holder.lr == 0.01
    assert Plain.lr == 0.5


def test_values_keep_the_scripts_types_and_find_their_place_by_any_spelling(trial):
    values = trial(
        {
            "act": "gelu",
            "out-dir": "b",
            "size": 3.0,
            "fixed": {"optimizer": {"betas": [0.1, 0.2]}},
            "fixed.optimizer.lr": 0.01,
            "flat": {"name": 2},
            "schedule": {"kind": "cosine", "steps": 5},
            "General/seed": 7,
        }
    )
    config = types.SimpleNamespace(act=Activation.RELU, out_dir=pathlib.Path("a"), size=3, seed=0)
    vars(config).update({"fixed": Frozen(), "flat.name": 1, "schedule": None, "other": 1})
    with begin(config) as run:
        assert values.complaint() is None
        assert vars(config) == {
            "act": Activation.GELU,
            "out_dir": pathlib.Path("b"),
            "size": 3,
            "seed": 7,
            "fixed": Frozen(optimizer=Optimizer(0.01, (0.1, 0.2))),
            "flat.name": 2,
            "schedule": {"kind": "cosine", "steps": 5},
            "other": 1,
        }
        assert type(config.size) is int
        assert (run.hparams["other"], run.hparams["fixed"]["optimizer"]["lr"]) == (1, 0.01)


PRELUDE = """
def track(**options):
    return undeterred.init(capture=False, **options)
def use(*things):
    return things[0]
args = argparse.Namespace(lr=0.5, epochs=1)
"""
TAKEN = [
    "track(hparams=args); used = args.lr",
    "track(hparams=vars(args)); used = args.lr",
    "config = {'lr': 0.5}; track(hparams=config); used = config['lr']",
    "config = {'lr': 0.5}; used = use(config, track(hparams=config))['lr']",
    "config = dict(vars(args)); track(hparams=config); print(config); used = args.lr",
    "use(args.lr); track(hparams=args); use(args.epochs); used = use(args).lr",
    "c = {'lr': 0.5, 'n': 1}; use(c['lr']); track(hparams=c); use(c['n']); used = c.get('lr')",
    "used = track(hparams={'lr': 0.5}).hparams['lr']",
    "track(hparams=Frozen()); used = undeterred.get_cluster_info().trial.hparams['lr']",
    "track(hparams={'other': 1}); track(hparams=args); used = args.lr",
    "box = [Optimizer()]; track(hparams=box[0]); used = box[0].lr",
    "me = Plain(); me.config = {'lr': 0.5}; track(hparams=me.config); used = me.config['lr']",
    "lr = 0.5; config = {'lr': lr}; track(hparams=config); used = use(config)['lr']",
    "lr = 0.5; config = {'lr': lr}; track(hparams=config); print(lr); used = config['lr']",
    "lr = 0.5; c = {'lr': lr}; track(hparams=c); lr = use(c)['lr']; used = lr",
    "lr = 0.5; c = {'lr': lr}; track(hparams=c)\n"
    "def fit(given): return given['lr']\nused = use(fit(c), lr)",
    "lr = args.lr; track(hparams=vars(args)); print(lr); used = args.lr",
    "c = dataclasses.asdict(Optimizer()); K = Optimizer; track(hparams=c); used = K(**c).lr",
    "drop = 0.5; config = {'lr': 0.5}; track(hparams=config); used = use(config, drop)['lr']",
    "o = Optimizer(); c = dataclasses.asdict(o); track(hparams=c); used = use(c, o.betas)['lr']",
    "a, b = Optimizer(), Optimizer(); use(a.lr); track(hparams=a); used = use(a, b).lr",
    "a = Plain(); use(a.lr); track(hparams=a); used = use(a, Plain).lr",
    "used = start().connect({'lr': 0.5})['lr']",
    "config = {'lr': 0.5}; start().connect(config, 'Train'); used = config['lr']",
    "start().connect({'lr': 0.5}); used = Task.current_task().get_parameter('lr', cast=True)",
    "start(); parser = argparse.ArgumentParser(); parser.add_argument('--lr', default=0.5)\n"
    "used = parser.parse_args([]).lr",
    "config = {'lr': 0.5}; core_v2.init(config=core_v2.Config(hparams=config))\n"
    "used = config['lr']; core_v2.close()",
]
UNTAKEN = [
    "track(hparams={'lr': args.lr})",
    "undeterred.init(hparams=dict(vars(args)), capture=False); print(args.lr)",
    "config = {'lr': args.lr}; track(name=str(config['lr']), hparams=config); print(args.lr)",
    "rate = args.lr; undeterred.init(hparams=args); print(rate)",
    "config = Optimizer(); track(hparams=dataclasses.asdict(config)); print(config.lr)",
    "rate = args.lr; undeterred.init(hparams=vars(args)); print(rate, args.epochs)",
    "config = {'lr': 0.5, 'n': 1}; use(config['lr']); track(hparams=config); use(config['n'])",
    "track(hparams=Optimizer())",
    "lr = 0.5; config = {'lr': lr}; track(hparams=config); print(config, lr)",
    "LR = 0.5; config = {'lr': LR}; start().connect(config); print(config, LR)",
    "o = Optimizer(); config = dataclasses.asdict(o); track(hparams=config); print(config, o.lr)",
    "built = Optimizer(args.lr); undeterred.init(hparams=args); use(args, built)",
    "o = Plain(); o.param_groups = [{'lr': use(args).lr}]; track(hparams=args); use(args, o)",
    "config = Frozen(); track(hparams=config); print(config.lr)",
    "config = collections.namedtuple('C', 'lr')(0.5); track(hparams=config); print(config.lr)",
    "config = {'learning_rate': 0.5}; track(hparams=config); print(config)",
    "track().log_hparams({'lr': 0.5})",
    "undeterred.init(); print(args.lr)",
    "start().connect({'lr': args.lr})",
    "kept = start().connect({'lr': args.lr})",
    "start().connect(args, ignore_remote_overrides=True); print(args.lr)",
    "core_v2.init(config=core_v2.Config(hparams={'lr': args.lr})); core_v2.close()",
]


@pytest.mark.parametrize("code", TAKEN + UNTAKEN)
def test_whether_the_values_take_effect(trial, code):
    values = trial({"lr": 0.01})
    scope = {"argparse": argparse, "collections": collections, "core_v2": core_v2, **globals()}
    scope["start"] = lambda: Task.init(auto_connect_frameworks=False)
    body = textwrap.indent(f"{PRELUDE}{code}\nreturn used", "    ")
    exec(f"def main():\n    used = None\n{body}", scope)
    used = scope["main"]()
    if code in TAKEN:
        assert (used, values.complaint()) == (0.01, None)
    else:
        assert "lr is " in values.complaint()


def test_a_config_that_only_records_a_scripts_globals_does_not_count(project):
    project.write(
        "train.py",
        """
        import undeterred
        rate = 0.5
        def train():
            return rate
        config = {"lr": rate}
        run = undeterred.init(hparams=config)
        run.log({"loss": train()}, group="validation")
        print(config)
        """,
    )
    searcher = {"metric": "loss", "max_length": None}
    hparams = {"lr": 0.01}
    project.run(
        entrypoint="python3 train.py", hyperparameters=hparams, searcher=searcher, check=False
    )
    assert "the script has 0.5, in the variable `rate`" in client.get_trial(1).error
    assert validations() == []


def test_a_value_that_the_holder_rejects_is_not_taken(trial):
    values = trial({"lr": 2.0})
    config = Model()
    begin(config)
    assert config.lr == 0.5
    assert "lr is 2.0, but the script has 0.5, in a Model that refuses it" in values.complaint()


def test_constants_and_arguments_need_no_place_in_the_holder(trial):
    space = {"note": {"type": "const"}, "rate": VARIED, "act": VARIED}
    entrypoint = "python3 a.py --lr=${hparams.rate} --act=${hparams.act}"
    values = trial(
        {"note": 1, "rate": 2, "act": "max"}, hyperparameters=space, entrypoint=entrypoint
    )
    args = argparse.Namespace(lr=2, act=max)
    begin(args)
    assert (vars(args), values.complaint()) == ({"lr": 2, "act": max}, None)


def test_what_a_script_has_made_of_a_passed_argument_stays(trial, monkeypatch):
    values = trial({"batch": 8, "kind": "adam", "bias": False}, entrypoint="python3 a.py ${args}")
    monkeypatch.setattr(sys, "argv", ["a.py", "--batch=8", "--kind=adam", "--bias=False"])
    parser = argparse.ArgumentParser()
    for name, kind in {"batch": int, "kind": str.upper, "bias": bool}.items():
        parser.add_argument(f"--{name}", type=kind)
    args = parser.parse_args()
    args.batch //= 2
    undeterred.init(hparams=args)
    assert (vars(args), values.complaint()) == ({"batch": 4, "kind": "ADAM", "bias": False}, None)


def validations(trial_id=1):
    return [
        (m.steps_completed, m.metrics)
        for m in client.get_trial(trial_id).iter_metrics("validation")
    ]


def test_a_script_without_its_values_is_never_ranked_and_stops_at_its_second_result(trial):
    trial({"lr": 0.01})
    run = begin(Frozen())
    run.log({"loss": 1.0}, group="validation")
    with pytest.raises(InvalidExperimentException, match=r"\$\{args\}"):
        run.log({"loss": 0.5}, group="validation")
    assert validations() == []


def test_a_script_may_validate_once_before_it_reads_its_values(trial):
    trial({"lr": 0.01})
    with begin(Frozen()) as run:
        run.log({"loss": 1.0}, group="validation")
        run.log({"loss": run.hparams["lr"]}, group="validation")
    assert validations() == [(0, {"loss": 1.0}), (1, {"loss": 0.01})]
    assert client.get_trial(1).series("loss").value.tolist() == [1.0, 0.01]


def test_time_is_the_time_metric_wherever_it_was_logged_and_otherwise_the_step(trial):
    trial({}, searcher={"metric": "training.loss", "time_metric": "epoch"})
    with begin(None) as run:
        run.log({"loss": 4.0, "other": 1}, step=10)
        run.log({"loss": 9.0}, step=10, group="validation")
        run.log({"loss": 3.0}, step=20)
        run.log({"epoch": 2}, step=20)
        run.log({"epoch": 3}, step=21, group="progress")
        run.log({"loss": 2.0}, step=30)
    expected = [(10, 4.0, 10), (20, 3.0, 2), (30, 2.0, 3)]
    assert validations() == [(s, {"training.loss": v, "epoch": t}) for s, v, t in expected]
    assert ("validation", "training.loss") not in client.get_trial(1).series_names()


@pytest.mark.parametrize("metric", ["validation/loss", "training.validation/loss", "loss"])
def test_a_clearml_scalar_reaches_the_searcher(trial, metric):
    trial({}, searcher={"metric": metric})
    logger = Task.init().get_logger()
    logger.report_scalar("validation", "loss", 2, 5)
    logger.report_scalar("train", "loss", 1, 6)
    assert validations() == [(5, {metric: 2.0})]


def test_a_logger_that_repeats_reports_adds_no_validation(trial):
    trial({})
    with undeterred.core.init() as context:
        context.train.report_validation_metrics(100, {"loss": 1.0})
        context.run.log({"loss": 1.0}, step=1, group="validation")
    assert validations() == [(100, {"loss": 1.0})]


def test_asha_stops_the_worse_trials_and_ranks_checkpoints_by_what_is_logged(project):
    project.write(
        "train.py",
        """
        import argparse, undeterred
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=9)
        args = parser.parse_args()
        with undeterred.init(hparams=args) as run, undeterred.core.init() as core:
            for step in range(1, 99):
                run.log({"loss": args.lr + abs(step - 3)}, step=step, group="validation")
                with core.checkpoint.store_path({"steps_completed": step}):
                    pass
                if run.should_stop():
                    break
        """,
    )
    searcher = {"name": "async_halving", "metric": "loss", "max_length": None, "max_trials": 4}
    searcher |= {"time_metric": "epochs", "max_time": 4, "num_rungs": 2, "divisor": 4}
    project.run(
        entrypoint="python3 train.py",
        hyperparameters={"lr": {"type": "double", "minval": 0, "maxval": 1}},
        searcher={**searcher, "max_concurrent_trials": 1},
    )
    experiment = client.get_experiment(1)
    trials = sorted(experiment.list_trials(), key=lambda one: one.id)
    rates = [one.hparams["lr"] for one in trials]
    # With four trials and a divisor of four, only the best so far passes the first rung.
    lengths = [4 if rate == min(rates[: index + 1]) else 1 for index, rate in enumerate(rates)]
    assert set(lengths) == {1, 4}
    for one, rate, length in zip(trials, rates, lengths, strict=True):
        assert one.state is client.TrialState.COMPLETED
        assert one.series("loss").value.tolist() == [rate + n for n in (2, 1, 0, 1)][:length]
        assert one.provenance["arguments"] == {"lr": rate}
    assert experiment.top_checkpoint().metadata["steps_completed"] == 3
    assert experiment.top_checkpoint().training.trial_id == rates.index(min(rates)) + 1


SCRIPT = """
import json, os, sys, undeterred
way = int(os.environ["DET_TRIAL_ID"])
lr = float(sys.argv[1]) if way == 1 else 0.5
config = {"lr": lr}
run = undeterred.init(hparams=config)
if way == 2 and os.fork() == 0:
    undeterred.get_cluster_info().trial.hparams
    os._exit(0)
if way == 2:
    os.wait()
run.log({"loss": lr}, group="validation")
if way == 3:
    run.close()
"""


def test_a_script_that_never_has_its_values_fails_once_however_it_ends(project):
    project.write("train.py", SCRIPT)
    project.run(
        entrypoint="python3 train.py ${hparams.lr}",
        hyperparameters={"lr": {"type": "categorical", "vals": [1, 2, 3, 4]}},
        searcher={"name": "grid", "metric": "loss", "max_length": None},
        max_restarts=3,
        check=False,
    )
    trials = [client.get_trial(number) for number in (1, 2, 3, 4)]
    assert [one.state.name for one in trials] == ["COMPLETED"] * 2 + ["ERROR"] * 2
    for one in trials[2:]:
        assert (len(one.attempts), validations(one.id)) == (1, [])
        assert f"lr is {one.hparams['lr']}, but the script has 0.5, in a dict from" in one.error


@pytest.mark.parametrize(
    ("source", "fails"),
    [("LR = 0.5", True), ("Adam(lr=0.5)", True), ("x = 0.5", False), ("lr == 0.5", False)],
)
def test_a_script_that_gives_no_settings_fails_if_it_sets_a_searched_name_itself(
    trial, tmp_path, monkeypatch, source, fails
):
    (script := tmp_path / "train.py").write_text(source)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    values = trial({"lr": 0.01, "x": 1})
    begin(None)
    assert ("lr is set in the script" in (values.complaint() or "")) is fails


def test_results_wait_for_a_script_whose_code_reads_its_values_late(trial, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text("rate = run.hparams['lr']")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    trial({"lr": 0.01})
    with begin(Frozen()) as run:
        for loss in (3, 2, 1):
            run.log({"loss": loss}, group="validation")
        assert validations() == []
        assert run.hparams["lr"] == 0.01
    assert [metrics["loss"] for _, metrics in validations()] == [3, 2, 1]


RANKS = """
import argparse, time, torch.distributed as dist, undeterred
dist.init_process_group("gloo")
args = argparse.Namespace(lr=0.5)
with undeterred.init(hparams=args) as run:
    step = 0
    while not run.should_stop():
        run.log({"loss": 1.0}, step=(step := step + 1), group="validation")
        time.sleep(0.02 * dist.get_rank())
    print("left at", step, "with", args.lr, run.hparams["lr"])
"""


def test_every_rank_has_the_values_and_stops_at_the_same_step_when_paused(project):
    project.write("train.py", RANKS)
    launcher = "python3 -m undeterred.launch.torch_distributed"
    process = project.start(
        entrypoint=f"{launcher} --nproc-per-node=2 -- python3 train.py",
        hyperparameters={"lr": 0.01},
        searcher={"metric": "loss", "max_length": None},
    )
    wait_until(lambda: client.find_trials("validation.loss = 1"))
    process.send_signal(signal.SIGTERM)
    process.wait(60)
    assert client.get_trial(1).state is client.TrialState.PAUSED
    assert printed(1) == [f"left at {len(validations())} with 0.01 0.01"] * 2
