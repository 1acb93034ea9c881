import csv
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from recording import open_trial, record_scores
from ruamel.yaml import YAML

from undeterred import __version__, client
from undeterred.journal.records import Split, Splits


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_version(run):
    assert run("--version") == f"undeterred {__version__}\n"


def test_listings_in_every_format(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    record_scores([math.nan, 0.25, math.inf], hparams={"lr": 0.1})
    record_scores([], name="second", project="vision")
    assert [e["id"] for e in strict_json(run("experiment list --json"))] == [1, 2]
    (second,) = csv_rows(run("e ls -a --csv --offset 1 --limit 1 --show_project"))
    assert (second["name"], second["project"]) == ("second", "vision")
    assert "lr=0.1" in run("e lt 1")
    listed = strict_json(run("e list-checkpoints 1 --json"))
    assert [c["validation"]["score"] for c in listed] == [0.25, "NaN", "Infinity"]
    _, only_row = run("e lc 1 --best 1").splitlines()
    assert only_row.startswith(listed[0]["uuid"])
    assert "weights" in run(f"c describe {listed[0]['uuid']}")
    assert strict_json(run(f"c describe {listed[0]['uuid']} --json")) == listed[0]


def test_describe(run):
    record_scores([0.5, 0.25])
    record_scores([])
    first, second = strict_json(run("e describe 1,2 --metrics --json"))
    assert [m["metrics"]["score"] for m in first["trials"][0]["metrics"]] == [0.5, 0.25]
    assert second["best_validation"] is None
    assert "score=0.25" in run("e describe 1 2 --metrics")
    run("e describe 1 --metrics --outdir out")
    assert len(csv_rows(Path("out/workloads.csv").read_text())) == 2
    trial = strict_json(run("t describe 1 --json --metrics-summary"))
    assert (trial["best_validation"], trial["metrics_summary"][0]["mean"]) == (0.25, 0.375)
    assert "0.375" in run("t describe 1 --metrics-summary --csv")


def test_a_failed_trial(run):
    with pytest.raises(KeyError), open_trial():
        raise KeyError("label")
    assert "KeyError: 'label'" in run("t describe 1")
    run("e wait 1", status=1)
    record_scores([])
    assert "COMPLETED" in run("e wait 2")


def test_config_reads_back_without_its_credentials(run):
    record_scores([], checkpoint_storage={"secret_key": "hunter2"}, data={"lr": 1e-5})
    assert YAML().load(run("e config 1")) == client.get_experiment(1).config
    for line in ("e config 1", "e config 1 --json", "e describe 1 --json"):
        assert "hunter2" not in run(line)


def test_series(run):
    record_scores([0.1 + 0.2, -math.inf])
    assert {"group": "validation", "name": "age"} in strict_json(run("t series 1 --json"))
    points = strict_json(run("t series 1 score --json"))
    assert [(p["step"], p["value"]) for p in points] == [(1, 0.1 + 0.2), (2, "-Infinity")]
    rows = csv_rows(run("t series 1 score --csv"))
    assert [float(row["value"]) for row in rows] == [0.1 + 0.2, -math.inf]


def test_splits(run):
    with open_trial() as context:
        drawn = {"train": Split([4, 0, 2], "Digits", 5), "validation": Split([2, 1], "Digits", 5)}
        context._attempt.link.append(Splits(drawn, automatic=True))
        context.run.log_split("test", ["a.png"])
    shown = run("trial splits 1")
    assert ["train", "3", "Digits", "5"] in [line.split() for line in shown.splitlines()]
    assert "Overlap of train and validation: 1\n" in shown
    assert "Overlap of test and train: unknown" in shown
    assert strict_json(run("t splits 1 --json")) == client.get_trial(1).splits()
    assert csv_rows(run("t splits 1 --csv"))[1] == {"split": "train", "id": "4"}


def test_downloads_take_the_checkpoint_that_was_asked_for(run):
    def weights(line):
        return [Path(folder, "weights").read_text() for folder in run(line).splitlines()]

    record_scores([0.1, 0.9, 0.5, None], smaller_is_better=False, experiment="search")
    record_scores([0.7], experiment="search")
    uuid = client.get_trial(2).top_checkpoint().uuid
    assert weights("t download 1 --best -q") == ["step 2"]
    assert weights("t download 1 --latest -q -o out") == ["step 4"]
    assert weights("t download 1 --best --sort-by age --smaller-is-better True -q") == ["step 1"]
    assert weights(f"t download 2 --uuid {uuid} -q") == ["step 1"]
    assert weights("e download 1 --top-n 2 -q -o top") == ["step 2", "step 1"]
    assert "holds another checkpoint" in run(f"c download {uuid} -o out", status=1)


def test_logs(run):
    with open_trial() as context:
        context.run.log_text("one\n\x1b[31mtwo\x1b[0m\x1b[2J\nERROR: three")
    assert run("t logs 1 --search two").endswith(" || two\\x1b[2J\n")
    assert strict_json(run("e logs 1 -f --level error --json"))["log"] == "ERROR: three"


def test_names_stay_text(run):
    name = "=cmd() [bold]x[/] \x1b[2J\nmore"
    record_scores([], name=name)
    _, row = run("e ls").splitlines()
    assert r"=cmd() [bold]x[/] \x1b[2J\nmore" in row
    assert csv_rows(run("e ls --csv"))[0]["name"].startswith("'=cmd()")
    assert strict_json(run("e ls --json"))[0]["name"] == name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t describe 9", "There is no trial 9."),
        ("e describe 1,x", "not 'x'"),
        ("e lt 99999999999999999999", "There is no experiment"),
        ("c describe nothing", "There is no checkpoint nothing."),
        ("e ls --json --csv", "not both"),
        ("t logs 1 --head 1 --tail 1", "not both"),
        ("t download 1", "--best, --latest and --uuid"),
        ("t series 1 scor", "Did you mean 'score'?"),
        ("e download-model-def 1", "without its code"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    record_scores([0.5])
    (printed,) = run(line, status=1).splitlines()
    assert message in printed


@pytest.mark.parametrize("line", ["t logs 1", "e ls", "e ls --json"])
def test_a_closed_pipe_is_quiet(line):
    with open_trial() as context:
        context.run.log_text("line\n" * 5000)
    command = [sys.executable, "-m", "undeterred", *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_start_up_imports_nothing_heavy():
    code = "import sys, undeterred.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sqlalchemy", "pydantic", "numpy", "torch"} & set(loaded)
