"""Settings, tables and missing numbers are stored as they were given."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import json
import math
import os
import random
import subprocess
import sys
import types

import attrs
import ml_collections
import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pydantic.v1
import pytest
import scipy.sparse
import torch
from absl import flags
from omegaconf import OmegaConf

import undeterred
from undeterred import client, core, util
from undeterred.catalog.runs import prior_runs
from undeterred.clearml import _figures
from undeterred.pytorch._reducers import Reducer, reduce_batches
from undeterred.tracking import media, settings, slots
from undeterred.tracking.tasks import parameters

SEED = 2**100 + 7
Betas = collections.namedtuple("Betas", "first second")
MISSING = [
    None,
    pd.NA,
    pd.NaT,
    np.ma.masked,
    np.ma.array([0.0], mask=True),
    np.datetime64("NaT"),
    pa.scalar(None, pa.float64()),
]


def begin(**options):
    return undeterred.init(capture=False, **options)


def loaded(encoded):
    return media.load(*encoded)


class Open(pydantic.BaseModel, extra="allow"):
    lr: float = 0.1


class Computed(pydantic.BaseModel):
    layers: int = 2

    @pydantic.computed_field
    @property
    def lr(self) -> float:
        return 0.1


class OldApi(pydantic.v1.BaseModel, extra="allow"):
    lr: float = 0.1


@attrs.define
class Slotted:
    lr: float = 0.1
    layers: int = 2


class Struct(msgspec.Struct):
    lr: float = 0.1
    layers: int = 2


class Private:
    def __init__(self, **values):
        self._values = values

    def __getattr__(self, name):
        if name in self.__dict__.get("_values", {}):
            return self._values[name]
        raise AttributeError(name)


class Optimizer:
    def __init__(self, lr=0.1):
        self._lr, self.layers = lr, 2

    @property
    def lr(self):
        raise AssertionError("A property may do anything.")


def absl_flags(is_parsed=True):
    values = flags.FlagValues()
    flags.DEFINE_float("lr", 0.1, "", flag_values=values, short_name="l")
    flags.DEFINE_integer("layers", 2, "", flag_values=values)
    flags.DEFINE_bool("logtostderr", False, "", flag_values=values, module_name="absl.logging")
    if is_parsed:
        values(["script"])
    return values


def config_dict():
    return ml_collections.ConfigDict({"lr": ml_collections.FieldReference(0.05) * 2, "layers": 2})


HOLDERS = {
    "absl": absl_flags,
    "unparsed": lambda: absl_flags(is_parsed=False),
    "config dict": config_dict,
    "frozen": lambda: ml_collections.FrozenConfigDict(config_dict()),
    "attrs": Slotted,
    "msgspec": Struct,
    "extras": lambda: Open(layers=2),
    "computed": Computed,
    "pydantic 1": lambda: OldApi(layers=2),
    "row": lambda: pd.DataFrame({"lr": [0.1], "layers": [2]}, dtype=object).iloc[0],
    "record": lambda: np.array([(0.1, 2)], [("lr", "f8"), ("layers", "i8")])[0],
    "private dict": lambda: Private(lr=0.1, layers=2),
    "properties": Optimizer,
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_settings_object_is_read_whole_at_any_depth(kind):
    holder = HOLDERS[kind]()
    nested = settings.as_dict({"inner": [holder]})["inner"][0]
    is_plain = kind in ("private dict", "properties")
    assert nested.pop("class", None) == (
        f"{__name__}.{type(holder).__name__}" if is_plain else None
    )
    for stored in (settings.as_dict(holder), nested):
        assert json.dumps(stored, sort_keys=True) == '{"layers": 2, "lr": 0.1}'


@pytest.mark.parametrize("kind", sorted(HOLDERS.keys() - {"properties", "record"}))
def test_a_searched_value_is_written_into_an_object_or_refused(kind):
    holder = HOLDERS[kind]()
    slot = slots.find(holder, ["lr"])
    is_taken = slot is not None and slot.put(0.5)
    assert is_taken == (kind not in ("unparsed", "frozen", "computed", "private dict"))
    assert not is_taken or settings.as_dict(holder)["lr"] == 0.5


def warmup(steps):
    return lambda step: step / steps


class Schedule:
    def __init__(self, warmup):
        self._warmup = warmup

    def __call__(self, step):
        return step / self._warmup


class Hidden:
    def __init__(self):
        self.__lr = 0.1

    @property
    def lr(self):
        return self.__lr


def test_keras_objects_are_stored_as_their_arguments(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", os.environ.get("KERAS_BACKEND", "torch"))
    keras = pytest.importorskip("keras")
    given = {"loss": keras.losses.Huber(2.0), "init": keras.initializers.HeNormal()}
    stored = settings.as_dict({**given, "optimizer": keras.optimizers.Adam(0.5)})
    assert (stored["loss"]["delta"], stored["init"]["seed"]) == (2.0, None)
    assert stored["optimizer"]["learning_rate"] == 0.5


def test_each_kind_of_value_has_an_exact_form():
    class Group:
        depth = 3

    loop = {"name": "loop"}
    loop["self"] = loop
    required = ml_collections.config_dict.required_placeholder(int)
    here = f"{__name__}.{test_each_kind_of_value_has_an_exact_form.__name__}.<locals>"
    cases = [
        (Betas(0.9, 0.99), {"first": 0.9, "second": 0.99}),
        ({10, 9, "a"}, [9, 10, "a"]),
        (math.sqrt, "math.sqrt"),
        (torch.optim.SGD, "torch.optim.sgd.SGD"),
        ([lambda x: x + 1, lambda x: x * 2], ["lambda x: x + 1", "lambda x: x * 2"]),
        (warmup(5), {"func": "lambda step: step / steps", "closure": {"steps": 5}}),
        (
            functools.partial(max, 1, key=abs),
            {"func": "max", "args": [1], "keywords": {"key": "abs"}},
        ),
        (Group, {"class": f"{here}.Group", "depth": 3}),
        (enum.Enum("Mode", "FAST").FAST, "FAST"),
        ([torch.float16, torch.device("cpu")], ["torch.float16", "device(type='cpu')"]),
        ([np.float32, np.dtype("f4")], ["numpy.float32", "dtype('float32')"]),
        (
            [decimal.Decimal("0.10"), fractions.Fraction(1, 3)],
            ["Decimal('0.10')", "Fraction(1, 3)"],
        ),
        ([1j, b"\xff", datetime.timedelta(1)], ["1j", "b'\\xff'", "datetime.timedelta(days=1)"]),
        ({1: "number", "1": "text"}, {"1 (int)": "number", "1": "text"}),
        (loop, {"name": "loop", "self": "<cycle>"}),
        (pydantic.SecretStr("hidden"), "SecretStr('**********')"),
        (ml_collections.ConfigDict({"a": required, "b": 1}), {"a": "???", "b": 1}),
        ([pd.Series([1, 2]), pl.Series([1, None]), torch.ones(1)], [[1, 2], [1, None], [1.0]]),
        ([pl.DataFrame({"a": [1, None]}), pa.table({"a": [1, None]})], [{"a": [1, None]}] * 2),
        (enum.Flag("Parts", "A")(0), 0),
        (Schedule(5), {"class": f"{__name__}.Schedule", "_warmup": 5}),
        (Hidden(), {"class": f"{__name__}.Hidden", "lr": 0.1}),
        (MISSING, [None] * len(MISSING)),
        (
            torch.nn.Dropout(0.2),
            {"class": "torch.nn.modules.dropout.Dropout", "p": 0.2, "inplace": False},
        ),
    ]
    if sys.version_info < (3, 11):  # Which cannot tell the lambdas of one line apart.
        del cases[4]
    assert [settings.stored(given) for given, _ in cases] == [stored for _, stored in cases]


def test_what_is_no_setting_is_described_and_left_alone(tmp_path, caplog):
    class Holder:
        def __init__(self):
            self.words, self.lr = list(range(10**5)), 0.1

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            raise AssertionError

    rows = (number for number in range(3))
    with (tmp_path / "log").open("w") as file:
        given = {"rows": rows, "model": torch.nn.Linear(1, 2), "data": Data(), "file": file}
        stored = settings.as_dict({**given, "array": np.zeros((10**4, 10**3)), "holder": Holder()})
        for value in given.values():
            with pytest.raises(TypeError, match="Settings come as"):
                settings.as_dict(value)
    assert list(rows) == [0, 1, 2]
    assert [stored["array"] in message for message in caplog.messages] == [True]
    assert (stored["rows"], stored["file"]) == ("<generator>", str(tmp_path / "log"))
    assert stored["model"] == "Linear(in_features=1, out_features=2, bias=True)"
    assert stored["data"].endswith(".Data>")
    assert stored["array"].startswith("<numpy.ndarray of shape (10000, 1000) #")
    assert (stored["holder"]["words"], stored["holder"]["lr"]) == ("<list of length 100000>", 0.1)


def test_settings_are_equal_in_processes_with_other_hash_seeds():
    script = """if True:
        from undeterred.tracking.settings import as_dict
        class Inner:
            def __init__(self):
                self.names, self.call, self.marker = set("abcdefgh"), self.__init__, object()
        print(as_dict({("key", frozenset("abcdefgh")): slice(set("abcdefgh"))}))
        print(as_dict({"inner": Inner(), frozenset("abcdefgh"): {Inner: {("a", 1), ("b", 2)}}}))
    """
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    )
    assert first == second
    assert "'names': ['a', 'b', 'c'" in first


def test_omegaconf_is_resolved_without_changing_what_the_script_gets(monkeypatch):
    monkeypatch.setenv("SOME_FOLDER", "/data")
    calls = itertools.count()
    resolvers = {"count": lambda: next(calls), "draw": random.uniform, "mul": lambda a, b: a * b}
    resolvers |= {"eval": eval, "calc": lambda text: eval(text)}
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, use_cache=True)
    written = {
        "required": "???",
        "unset": "${oc.env:SOME_UNSET_FOLDER}",
        "unknown": ["${nothing:here}"],
        "number": "${count:}",
        "noise": "${draw:0,1}",
        "imported": "${eval:'__import__(\"random\").random()'}",
        "global": "${calc:'random.random()'}",
        "twice": "${mul:${number},2}",
    }
    model = {
        "lr": "${lr}",
        "double": "${mul:${eval:${calc:'str(${lr})'}},2}",
        "root": "${oc.env:SOME_FOLDER}",
    }
    config, state = OmegaConf.create({**written, "lr": 0.1, "model": model}), random.getstate()
    try:
        with begin(hparams=config) as run:
            run.log_hparams(config.model, "again")
            run.log_artifact("config", config)
        config.lr = 1
        assert (config.number, config.model.double, random.getstate()) == (0, 2, state)
    finally:
        for name in resolvers:
            OmegaConf.clear_resolver(name)
    model = {"lr": 0.1, "double": 0.2, "root": "/data"}
    assert client.get_trial(run.id).artifact("config").load() == {
        **written,
        "lr": 0.1,
        "model": model,
    }
    assert client.get_trial(run.id).hparams == {
        **written,
        "lr": 0.1,
        "model": model,
        "again": model,
    }


def test_clearml_takes_parameters_that_do_not_resolve():
    given = OmegaConf.create({"Data/root": "???", "model": {"lr": "${nothing}"}})
    assert parameters.nested(given) == {"Data": {"root": "???"}, "model": {"lr": "${nothing}"}}


def test_a_long_integer_is_exact_in_the_store_and_in_filters():
    for seed in (SEED, SEED + 1):
        with begin(hparams={"seed": seed}) as run:
            run.log_hparams({"late": [-seed], "vast": 10**400})
            run.set_metadata({"seed": seed})
    trial = client.get_trial(run.id)
    assert trial.hparams == run.hparams == {"seed": seed, "late": [-seed], "vast": 10**400}
    assert trial.metadata == {"seed": seed}
    for query, expected in {f"= {seed}": [2], f"!= {seed}": [1], "> 1e30": [1, 2]}.items():
        assert sorted(found.id for found in client.find_trials(f"hparams.seed {query}")) == expected


@pytest.mark.parametrize("is_late", [False, True])
def test_a_job_that_an_earlier_release_recorded_is_found_again(monkeypatch, is_late):
    def run_job(hparams):
        with begin(name="job", resume=True, hparams=None if is_late else hparams) as run:
            run.log_hparams(hparams if is_late else {})
            run.log({"loss": 1.0})
        return run.id

    older = {
        "model": {"lr": 0.1},
        "optimizer": f"<{__name__}.Optimizer object at 0x7f00>",
        "betas": [0.9, 0.99],
        "seed": float(SEED),
        "tags": "{'b', 'a'}",
        "act": "<built-in function sqrt>",
        "queue": [[0.9, 0.99]],
    }
    with monkeypatch.context() as earlier:
        earlier.setattr(prior_runs, "_FORM", "unknown")
        first = run_job(older)
    given = {"model": Open(depth=3), "optimizer": Optimizer(), "betas": Betas(0.9, 0.99)}
    given |= {"seed": SEED, "tags": {"a", "b"}, "act": math.sqrt}
    given |= {"queue": collections.deque([Betas(0.9, 0.99)])}
    assert [run_job(given), run_job(given)] == [first, first]
    assert run_job({**given, "betas": Betas(0.5, 0.99)}) != first
    # What this release has recorded is compared whole.
    assert run_job({"model": Open()}) != run_job({"model": Open(depth=3)})


def test_arguments_that_an_earlier_release_recorded_are_the_same_job(monkeypatch):
    def run_job(args):
        only = dict.fromkeys(("git", "packages", "console", "resources"), False)
        with undeterred.init(name="job", resume=True, capture=only) as run:
            run.log({"loss": 1.0})
        return run.id

    with monkeypatch.context() as earlier:
        earlier.setattr(prior_runs, "_FORM", "unknown")
        first = run_job(argparse.Namespace(seed=float(SEED), tags="{'b', 'a'}"))
    assert run_job(argparse.Namespace(seed=SEED, tags={"a", "b"})) == first
    assert run_job(argparse.Namespace(seed=SEED, tags={"a"})) != first


@dataclasses.dataclass
class Row:
    id: int
    loss: float | None


def test_a_table_keeps_its_shape_from_any_container():
    columns = {"id": [7, 8, 9], "loss": [0.5, None, 0.25]}
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    nullable = pd.DataFrame(columns).convert_dtypes()
    masked = np.ma.array([(7, 0.5), (8, 0.0), (9, 0.25)], dtype=[("id", "i8"), ("loss", "f8")])
    masked["loss"][1] = np.ma.masked
    forms = [
        pl.DataFrame(columns),
        pl.LazyFrame(columns),
        pa.table(columns),
        pa.record_batch(columns),
        nullable,
        nullable.set_index("id")["loss"],
        masked,
        {"id": pa.array(columns["id"]), "loss": pl.Series(columns["loss"])},
        (Row(*row) for row in rows),
        list(nullable.itertuples(index=False)),
        [{"id": 7, "loss": 0.5}, {"id": 8}, types.SimpleNamespace(loss=0.25, id=9)],
    ]
    for form in forms:
        assert repr(loaded(media.table(form))) == repr({"columns": ["id", "loss"], "rows": rows})
    for form in (np.eye(2), torch.eye(2), scipy.sparse.eye(2).tocsr(), [[1, 0], [0, 1]]):
        assert loaded(media.table(form)) == {"columns": ["0", "1"], "rows": [[1, 0], [0, 1]]}
    assert len(loaded(media.table(zip("ab", (0.5, 0.25), strict=True)))["rows"]) == 2
    for form in ([["a", None], ["b", 0.5]], {"a": 7, "b": 0.5}.items()):
        assert loaded(media.table(form))["rows"] == [list(row) for row in form]
    assert loaded(media.table([["model", 2020], ["a", 0.5]]))["columns"] == ["model", "2020"]
    assert loaded(media.table(pl.Series("id", [7]))) == {"columns": ["id"], "rows": [[7]]}
    repeated = pd.DataFrame([[1, 0.5], [2, 1.5]], columns=[0, 0]).iloc[1:]
    assert loaded(media.table(repeated)) == {"columns": ["index", "0", "0"], "rows": [[1, 2, 1.5]]}
    with pytest.raises(ValueError, match="different indexes"):
        media.table({"a": pd.Series([1, 2]), "b": pd.Series([1, 2], [1, 0])})
    for frame in (pl.DataFrame(columns), nullable, pa.table(columns)):
        line = _figures.points(_figures.SeriesInfo("line", frame), "xy", "lines")
        (trace,) = loaded(media.figure({"data": [line]}))["data"]
        assert [trace["x"], trace["y"]] == list(columns.values())


def test_frames_of_other_libraries_are_artifacts():
    frame = pl.DataFrame({"id": pl.Series([7, None], dtype=pl.UInt8), "name": ["a", "b"]})
    given = {"polars": frame, "lazy": frame.lazy(), "arrow": pa.table({"id": [7, None]})}
    with begin() as run:
        for name, value in given.items():
            run.log_artifact(name, value)
    polars, lazy, arrow = (client.get_trial(run.id).artifact(name).load() for name in given)
    assert polars.equals(frame) and lazy.schema == frame.schema and arrow.equals(given["arrow"])


def test_a_missing_number_adds_no_point_and_is_not_ranked():
    with core.init() as context:
        for step, missing in enumerate(MISSING):
            context.run.log({"logged": missing, "loss": 1.0})
            if not np.ndim(missing):  # A report keeps an array's shape.
                context.train.report_validation_metrics(step, {"auc": missing})
        context.train.report_validation_metrics(0, {"auc": 0.5})
        context.train.report_validation_metrics(0, {"auc": None})
    trial = client.get_trial(context.run.id)
    assert trial.series("loss").step.tolist() == list(range(len(MISSING)))
    assert trial.series("auc").value.tolist() == [0.5]
    assert "logged" not in trial.summary_metrics["avg_metrics"]
    assert trial.summary_metrics["validation_metrics"]["auc"]["mean"] == 0.5


def test_a_missing_number_is_left_out_of_means_and_histograms():
    assert util.average([1.0, *MISSING, 3.0]) == 2.0
    arrays = [np.ma.array([1.0, 0.0], mask=[False, True]), np.array([3.0, 4.0])]
    assert util.average(arrays).tolist() == [2.0, 4.0]
    assert reduce_batches(Reducer.AVG, arrays, [1, 1]).tolist() == [2.0, 4.0]
    assert reduce_batches(Reducer.MIN, arrays, [1, 1]).tolist() == [1.0, 4.0]
    given = [2, None, 4]
    forms = [given, iter(given), [2, np.ma.masked, 4], np.ma.masked_equal([2, 0, 4], 0)]
    for form in (*forms, pd.array(given), pl.Series(given), pa.array(given), pl.LazyFrame(given)):
        histogram = loaded(media.histogram(form, bins=2))
        assert (histogram["counts"], histogram["edges"], histogram["nan"]) == ([1, 1], [2, 3, 4], 1)
