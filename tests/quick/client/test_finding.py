import contextlib
import csv
import datetime
import getpass
import io
import json
import math
import operator
import random

import pytest
from quick.cli.conftest import run  # noqa: F401
from store_support import Trial as SupervisedTrial
from support import local_store

from undeterred import client
from undeterred.catalog import schema as t
from undeterred.catalog.entities import experiments
from undeterred.catalog.ingestion import apply
from undeterred.catalog.queries import filters
from undeterred.errors import InvalidFilter, UndeterredError
from undeterred.journal import records

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def add(*runs):
    """Trials from (config, hparams, {(group, name): values}), in one transaction for speed."""
    with local_store().database.writing() as connection:
        for config, hparams, series in runs:
            experiment = experiments.add_experiment(
                connection, {"name": "x", **config}, managed=False
            )
            trial = experiments.add_trial(connection, experiment, 0, hparams, 0)
            attempt = {"uuid": str(trial), "trial_id": trial, "number": 1, "started": 0, "ended": 1}
            connection.execute(t.attempts.insert(), attempt)
            points = [
                records.Scalars(group, step, 0.0, {name: value})
                for (group, name), values in series.items()
                for step, value in enumerate(values)
            ]
            apply.apply(connection, apply.find_attempt(connection, str(trial)), points)


def ids(*arguments, **options):
    return [trial.id for trial in client.find_trials(*arguments, **options)]


@pytest.fixture
def three():
    add(
        (
            {"name": "Base_1", "project": "vision", "labels": ["a", 'é", "b'], "task_type": "test"},
            {"lr": 5e-4, "opt": {"name": "adam"}, "amp": True, "odd key": "it's"},
            {("validation", "loss"): [0.1, 0.25], ("training", "grad/norm.l2"): [-1.0, 2.0, 3.0]},
        ),
        (
            {"name": "Base-2", "labels": ["b"]},
            {"lr": 0.1, "amp": False},
            {("validation", "loss"): [0.5, math.nan], ("my group", 'a "b"'): [1.0]},
        ),
        ({}, {"lr": None}, {("system", "cpu"): [1.0] * 9}),
    )


def test_every_kind_of_field(three):
    expected = {
        "": [1, 2, 3],
        "hparams.lr < 0.01 and validation.loss < 0.3": [1],
        "hparams.lr==5e-4 OR id in (3, 99999999999999999999)": [1, 3],
        "hparams.opt.name = 'adam' and hparams.amp == True": [1],
        r"""hparams."odd key" = 'it\'s'""": [1],
        r'"my group"."a \"b\"" >= 1': [2],
        "min(training.grad/norm.l2) > -1.5 and max(training.grad/norm.l2) < inf": [1],
        "validation.loss != 0.25": [],
        "not validation.loss == 0.25": [2, 3],
        "validation.loss is null and max(validation.loss) is not null": [2],
        "hparams.lr is null": [3],
        "name contains 'base_'": [1],
        'name = "x\' OR 1=1 --"': [],
        "labels contains 'b'": [2],
        """tags = 'é", "b'""": [1],
        "labels is null": [3],
        "project = 'vision' and task_type = 'test' and experiment_id = 1": [1],
        f"user = '{getpass.getuser()}' and workspace is not null and state = 'queued'": [1, 2, 3],
        "created > '2020-01-01' and created < '2999-01-01T00:00Z' and ended is null": [1, 2, 3],
        "steps_completed = 2": [1],
        "steps_completed = 0": [3],
    }
    assert {text: ids(text) for text in expected} == expected
    first = client.find_trials()[0]
    assert (first.name, first.project, first.labels) == ("Base_1", "vision", {"a", 'é", "b'})


def test_order_and_pages(three):
    assert ids(sort_by="-hparams.lr") == ids(sort_by="hparams.lr", order_by="desc") == [2, 1, 3]
    assert ids(order_by=client.OrderBy.DESC, offset=1, limit=1) == [2]
    assert ids(sort_by=["state", "-name"], limit=10**30) == [3, 1, 2]
    page = local_store().finder.page(
        "id < 3", columns=["name, min(validation.loss)"], offset=1, limit=5
    )
    assert (page.total, page.cells) == (2, {"name": ["Base-2"], "min(validation.loss)": [0.5]})
    assert local_store().finder.page(experiment_id=3).total == 1
    counts = {column.name: column.trial_count for column in local_store().finder.columns()}
    assert (counts["id"], counts["validation.loss"], counts["hparams.opt.name"]) == (3, 2, 1)
    for name in counts:
        assert local_store().finder.page(f"{name} is null", columns=[name]).warnings == []
    assert [c.name for c in local_store().finder.columns(3) if c.kind == "series"] == ["system.cpu"]
    for options in (
        {"limit": -1},
        {"order_by": "up"},
        {"sort_by": "labels"},
        {"sort_by": client.TrialSortBy.ID},
        {"sort_by": "-id", "order_by": "asc"},
    ):
        with pytest.raises(UndeterredError):
            client.find_trials(**options)


def test_a_field_that_no_trial_has_is_pointed_out(three, caplog):
    assert ids("min(validation.los) < 1", sort_by="hparams.Lr") == []
    assert caplog.messages == [
        "No trial has validation.los. Did you mean 'validation.loss'?",
        "No trial has hparams.Lr. Did you mean 'hparams.lr'?",
    ]


def test_rolled_back_points_never_count():
    trial = SupervisedTrial(local_store())
    writer = trial.attempt()
    writer.log(1, 5.0)
    writer.save_in_own_loop(1)
    writer.log(2, 0.5)
    writer.log(2, 1.0, name="late")
    assert ids("training.m = 0.5 and steps_completed = 2") == [trial.id]
    trial.attempt()
    shown = "training.m = 5 and min(training.m) = 5 and training.late is null"
    assert ids(f"{shown} and steps_completed = 1") == [trial.id]
    assert "training.late" not in client.find_trials().table().columns


def test_mistakes_name_their_place_and_cause():
    for text, position, cause in [
        ("id <", 4, "but it ends there"),
        ("(id = 1", 7, "expected '\\)'"),
        ("id = 1 && id = 2", 7, "expected 'and', 'or' or the end"),
        ("name = base", 7, "text in quotes"),
        ("name = 'base", 7, "never closed"),
        ("id = 1 or nmae = 'x'", 10, "try name"),
        ("lr < 1", 0, "hparams.NAME"),
        ("id = 1 and name < 3", 11, "name is text"),
        ("training.loss = 'low'", 0, "is a number"),
        ("training.loss == nan", 17, "is null"),
        ("min(hparams.lr) < 1", 4, "takes a series"),
        ("state = 'done'", 0, "COMPLETED"),
        ("created > 'May'", 0, "not a time"),
        ("name = '\ud800'", 8, "not allowed"),
        ("(" * 5000, 13, "12 deep"),
        ("id=1 or " * 101, 800, "100 comparisons"),
        ("x" * 10**6, 10_000, "10,000 characters"),
    ]:
        with pytest.raises(InvalidFilter, match=f"character {position + 1}: .*{cause}"):
            client.find_trials(text)


def test_the_database_takes_whatever_the_limits_allow(three):
    for leaf in ("steps_completed != 7", "min(validation.loss) != 7", "hparams.lr is null"):
        for wrapper, levels in (("id<0 or id>0 and ({})", 1), ("id<0 or id>0 and not ({})", 2)):
            text = leaf
            for _ in range(filters.MAX_DEPTH // levels):
                text = wrapper.format(text)
            assert ids(text) == ids(leaf)
        assert ids("not " * filters.MAX_DEPTH + leaf) == ids(leaf)
    assert ids(" or ".join(["hparams.lr != 0.1"] * filters.MAX_COMPARISONS)) == [1]
    assert ids(f"id in ({'2,' * 4990}3)") == [2, 3]


def test_random_filters_agree_with_python():
    rng = random.Random(0)
    numbers, words = [-1.5, 0.0, 1.0, 5e-4, math.inf], ["adam", "Adamw", "1", "%", ""]
    runs, known = [], []
    for _ in range(30):
        anything = [*numbers, *words, None, math.nan, True]
        hparams = {key: rng.choice(anything) for key in "ab" if rng.random() < 0.8}
        losses = rng.choices([*numbers, math.nan], k=rng.randrange(4))
        finite = [loss for loss in losses if math.isfinite(loss)]
        name = rng.choice(words[:-1])
        runs.append(({"name": name}, {"h": hparams}, {("validation", "loss"): losses}))
        values = {
            **{f"hparams.h.{key}": hparams.get(key) for key in "ab"},
            "name": name,
            "validation.loss": losses[-1] if losses else None,
            "min(validation.loss)": min(finite, default=None),
            "max(validation.loss)": max(finite, default=None),
        }
        known.append({field: v for field, v in values.items() if v is not None and v == v})
    add(*runs)
    fields, finder = list(values), local_store().finder

    def comparison():
        field = rng.choice(fields)
        pool = words if field == "name" else numbers + words * field.startswith("hparams")
        one, other = rng.choices(pool, k=2)
        tests = {
            f"== {one!r}": lambda v: v == one,
            f"!= {one!r}": lambda v: v != one,
            f"in ({one!r}, {other!r})": lambda v: v in (one, other),
            f"not in ({one!r}, {other!r})": lambda v: v not in (one, other),
            "is not null": lambda v: True,
        }
        for sign, holds in ORDERINGS.items():
            tests[f"{sign} {one!r}"] = lambda v, holds=holds: (
                isinstance(v, str) == isinstance(one, str) and holds(v, one)
            )
        if isinstance(one, str):
            tests[f"contains {one!r}"] = lambda v: isinstance(v, str) and one.lower() in v.lower()
        text, test = rng.choice(list(tests.items()))
        return f"{field} {text}", [field in trial and test(trial[field]) for trial in known]

    for _ in range(80):
        # Python's own precedence is the answer, so each comparison stands in as its truth.
        shape = rng.choice(["_", "not _", "_ or _ and _", "not _ and _ or _", "not (_ or _) and _"])
        shape = shape.replace("_", "{}")
        texts, truths = zip(*(comparison() for _ in range(3)), strict=True)
        chosen = [i for i in range(30) if eval(shape.format(*(truth[i] for truth in truths)))]
        field, reverse = rng.choice(fields), rng.random() < 0.5
        order = []
        for kind in (int | float, str):
            alike = [i for i in chosen if isinstance(known[i].get(field), kind)]
            order += sorted(alike, key=lambda i: known[i][field], reverse=reverse)
        order += [i for i in chosen if field not in known[i]]
        page = finder.page(shape.format(*texts), sort_by=["-" * reverse + field])
        assert [row.id - 1 for row in page.trials] == order, shape.format(*texts)


def test_garbled_filters_work_or_are_refused_cleanly(three):
    rng, finder, worked = random.Random(0), local_store().finder, 0
    fields = [*filters.ATTRIBUTES, "hparams.lr", "max(validation.loss)", "'a'.'b'"]
    signs = ["=", "!=", "<", "contains", "in (1,", "is not null", "not in ("]
    values = ["1e999", "-.5", "'0001-01-01'", "'x')", "true", '"\\"', "''"]
    noise = [*"()'\"\\.,-\x00\udc80;%İ٣", " not ", " or ", "__import__('os')"]
    for _ in range(1000):
        text = " ".join(map(rng.choice, (fields, signs, values)))
        for _ in range(rng.randrange(3)):
            place = rng.randrange(len(text))
            text = text[:place] + rng.choice(noise) + text[place + rng.randrange(2) :]
        with contextlib.suppress(InvalidFilter):
            finder.page(text, limit=0)
            worked += 1
    assert 30 < worked < 500


def test_the_commands(three, run):  # noqa: F811
    header, row = run("trial find 'hparams.lr < 0.01' --sort-by -validation.loss").splitlines()
    assert header.split()[-2:] == ["hparams.lr", "validation.loss"]
    assert row.split()[-2:] == ["0.0005", "0.25"]
    listed = run("t find --columns id,validation.loss --sort-by -id --limit 2 --json")
    assert json.loads(listed) == [
        {"id": 3, "validation.loss": None},
        {"id": 2, "validation.loss": "NaN"},
    ]
    first = next(csv.DictReader(io.StringIO(run("t find --csv"))))
    assert (first["hparams.opt.name"], first["training.grad/norm.l2"]) == ("adam", "3.0")
    assert datetime.datetime.fromisoformat(first["created"]).tzinfo
    assert "at character 5" in run("t find 'id <'", status=1)

    points = json.loads(run("t series 1 loss grad/norm.l2 --json"))
    assert [(p["group"], p["value"]) for p in points[1:3]] == [
        ("validation", 0.25),
        ("training", -1),
    ]
    assert [e["steps_completed"] for e in json.loads(run("e ls --json"))] == [2, 1, 0]
    described = [line.split() for line in run("t describe 1").splitlines()]
    assert ["Name", "Base_1"] in described
    assert ["validation", "loss", "2", "1", "0.25"] in described
