import csv
import io
import json
import math
import pickle
import sys

import numpy as np
import pytest
import sqlalchemy as sa
from recording import open_trial

from undeterred import client
from undeterred.catalog.series import decode_chunks, encode_chunk, make_series
from undeterred.errors import NotFoundException

VALUES = [0.1 + 0.2, -5e-324, math.inf, -math.inf, math.nan]


def test_series_lose_no_point_and_no_digit(tmp_path):
    steps = [5, 5, 0, -1, 2**62 + 1]
    with open_trial() as context:
        for step, value in zip(steps, VALUES, strict=True):
            context.run.log({"loss": value}, step)
        context.run.log({"loss": 7, "=1+1": 8}, 5, group="validation")
    trial = client.get_trial(1)
    series = trial.series("loss", "training")
    series.to_csv(tmp_path / "loss.csv")
    saved = list(csv.DictReader(io.StringIO((tmp_path / "loss.csv").read_text())))
    for rows in (
        saved,
        json.loads(series.to_json(), parse_constant=pytest.fail),
        series.to_dataframe().to_dict("records"),
    ):
        assert [int(row["step"]) for row in rows] == steps
        np.testing.assert_array_equal([float(row["value"]) for row in rows], VALUES)

    frame = trial.series_table(["=1+1", "loss"]).to_dataframe()
    assert list(frame.columns) == ["group", "name", "step", "value", "time"]
    assert list(frame["group"]) == ["validation", *["training"] * 5, "validation"]
    np.testing.assert_array_equal(frame["value"], [8, *VALUES, 7])
    assert "validation,'=1+1,5,8.0," in trial.series_table(group="validation").to_csv()
    with pytest.raises(NotFoundException, match="Did you mean 'loss'"):
        trial.series_table(["loss", "los"])
    with pytest.raises(NotFoundException, match="Did you mean 'validation'"):
        trial.series_table(group="valdation")


def test_chunks_of_any_size_and_width_decode_as_one():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.random(3000), rng.random(2003, np.float32)])
    whole = make_series(rng.integers(-(2**62), 2**62, 5003), values, np.arange(5003) / 4)
    parts = (whole[:3000], whole[3000:3003], whole[3003:])
    decoded = decode_chunks([encode_chunk(part)["data"] for part in parts])
    for column in ("step", "value", "time"):
        np.testing.assert_array_equal(getattr(decoded, column), getattr(whole, column))


def test_trials_as_a_table(monkeypatch):
    for lr in (0.1, 1e-5):
        with open_trial(experiment="sweep", hparams={"opt": {"lr": lr}, "cmd": "@x"}) as context:
            context.run.log({"loss": 0.0})
            context.run.log({"loss": lr * 3})
    trials = pickle.loads(pickle.dumps(client.get_experiment(1).list_trials()))
    frame = trials.to_dataframe()
    assert list(frame["hparams.opt.lr"]) == [0.1, 1e-5]
    assert list(frame["training.loss"]) == [0.1 * 3, 1e-5 * 3]
    assert trials[1:].table(["id", "hparams.cmd"]).to_csv() == "id,hparams.cmd\n2,'@x\n"
    assert trials.table("min(training.loss)")["min(training.loss)"] == [0.0, 0.0]
    assert (trials[:0].to_json(), trials[:0].to_csv()[:3]) == ("[]", "id,")

    monkeypatch.setitem(sys.modules, "pandas", None)
    assert json.loads(trials.to_json())[1]["state"] == "COMPLETED"
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[pandas\]"'):
        trials.to_dataframe()


def test_many_series_take_no_more_queries_than_few():
    def queries_to_read(count):
        with open_trial() as context:
            for value in (3.0, 1.0):
                context.run.log({f"m{i}": value + i for i in range(count)})
            context.run.log({f"m{i}": math.inf for i in range(1, count, 2)})
        (trial,) = found = client.find_trials(f"id = {context.run.id}")
        statements = []

        def note(*arguments):
            statements.append(arguments[2])

        sa.event.listen(sa.Engine, "before_cursor_execute", note)
        try:
            summaries = trial.summary_metrics["avg_metrics"]
            assert len(trial.series_table(group="training")) == count * 2.5
            assert found.table()[f"training.m{count - 2}"] == [count - 1]
            assert trial.series("m0").value.tolist() == [3.0, 1.0]
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", note)
        numbers = {"count": 2, "sum": 4.0, "min": 1.0, "max": 3.0, "mean": 2.0, "last": 1.0}
        assert (len(summaries), summaries["m0"]) == (count, {"type": "number", **numbers})
        assert (summaries["m1"]["min"], summaries["m1"]["max"]) == (2.0, math.inf)
        return len(statements)

    assert queries_to_read(2) == queries_to_read(500)
