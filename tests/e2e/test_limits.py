"""Each limit in docs/reference/limits.md is met at its number, and refused just past it."""

import contextlib
import http.client
import os
import re
import struct
import uuid
from pathlib import Path

import pytest
from quick.archive.test_archive import SAMPLE, read_entries, sealed, stream_of
from server_support import Server

import undeterred
from undeterred import client, core
from undeterred.archive.importing import import_archive
from undeterred.catalog.queries.listings import Listings, Selection
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig, load_config
from undeterred.errors import UndeterredError
from undeterred.journal import records
from undeterred.search import preview
from undeterred.storage import snapshot
from undeterred.tracking import media

UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
PAGE = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
STATED = dict(re.findall(r"^\| (?!What)(.+) \| (.+) \|$", PAGE, re.MULTILINE))
SEARCHER = "searcher: {name: single, metric: m}\n"


def limit_on(what):
    number, _, unit = STATED[what].partition(" ")
    return int(number.replace(",", "")) * UNITS.get(unit, 1)


def names_the_limit(message, what):
    limit = limit_on(what)
    forms = (STATED[what], f"{limit:,}", str(limit), f"{limit / 2**20:.1f} MiB")
    if limit == 2**63 - 1:
        forms = ("64 bits",)
    return any(re.search(rf"(?<![\d,]){re.escape(form)}(?!,?\d)", message) for form in forms)


def load(text):
    Path("config.yaml").write_text(text)
    return load_config("config.yaml")


def load_values(count):
    """The root, the searcher, `data` and `unit` take 106, and `rest` takes 1 beside its items."""
    aliases, single = divmod(count - 106, 100)
    items = ["*unit"] * aliases + ["0"] * single
    load(f"{SEARCHER}data:\n  unit: &unit {[0] * 99}\n  rest: [{', '.join(items)}]")


def load_characters(count):
    keys_and_values = "searcher name single metric m data unit rest".replace(" ", "")
    uses, single = divmod(count - len(keys_and_values), 1000)
    items = ["*unit"] * (uses - 1) + ["x" * single]
    load(f"{SEARCHER}data:\n  unit: &unit {'x' * 1000}\n  rest: [{', '.join(items)}]")


def plan(hyperparameters, **searcher):
    written = {"searcher": {"metric": "m", **searcher}, "hyperparameters": hyperparameters}
    return preview(ExperimentConfig.model_validate(written))


def plan_grid(*counts):
    axis = {"type": "double", "minval": 0, "maxval": 1}
    plan({f"x{i}": axis | {"count": count} for i, count in enumerate(counts)}, name="grid")


def plan_rungs(count):
    timing = {"time_metric": "batches", "max_time": 10**9, "divisor": 1.1}
    plan({}, name="async_halving", num_rungs=count, max_trials=4, **timing)


def list_code(*, size=0, files=1):
    Path("code").mkdir(exist_ok=True)
    with Path("code/0").open("wb") as file:
        file.truncate(size)
    for number in range(len(os.listdir("code")), files):  # noqa: PTH208
        os.link("code/0", f"code/{number}")
    snapshot.list_code(Path("code"))


def name_of(size):
    """Mostly of two-byte letters, since the limit counts bytes."""
    return "é" * (size // 2) + "x" * (size % 2)


def log(name="loss", step=0, group="training"):
    with undeterred.init(capture=False) as run:
        run.log({name: 0.5}, step, group)
    series = client.get_trial(run.id).series(name, group=group)
    assert (series.step.tolist(), series.value.tolist()) == ([step], [0.5])


def encode_table(size):
    _, empty = media.table([["text"], [""]])
    media.table([["text"], ["x" * (size - len(empty))]])


def import_stream(stream, *, is_sound_but_for):
    """What is within the limit is read on, up to the other fault that these archives have."""
    Path("archive").write_bytes(sealed(stream))
    try:
        import_archive(Store(), Path("archive"))
    except UndeterredError as error:
        if is_sound_but_for not in str(error):
            raise


def import_entry(size):
    import_stream(struct.pack("<I", size), is_sound_but_for="cannot be decompressed")


def import_rows(count):
    rows = {"type": "rows", "table": "workspaces", "columns": ["id"], "rows": [[1]] * count}
    import_stream(stream_of([read_entries(SAMPLE)[0], rows]), is_sound_but_for="constraint failed")


def list_columns(count):
    columns = ",".join(f"hparams.x{number}" for number in range(count))
    Listings(Store().database).trials(Selection(columns=columns), 1, 0)


ATTEMPTS = {
    "Size of a config file": lambda n: load(f"{SEARCHER}#".ljust(n, "x")),
    "Levels of nesting in a config": lambda n: load(
        f"{SEARCHER}data: {'{a: ' * (n - 1)}1{'}' * (n - 1)}"
    ),
    "Values in a config, lists and mappings included": load_values,
    "Characters in a config's keys and values": load_characters,
    "Points in a grid": plan_grid,
    "Rungs in a bracket": plan_rungs,
    "Size of the code": lambda n: list_code(size=n),
    "Files and folders in the code": lambda n: list_code(files=n),
    "Name of a metric": lambda n: log(name=name_of(n)),
    "Name of a group": lambda n: log(group=name_of(n)),
    "Step, of either sign": lambda n: log(step=-n),
    "Size of an image, table or figure": encode_table,
    "Characters in a [filter](../guide/finding.md)": lambda n: client.find_trials(
        "id = 1".ljust(n)
    ),
    "Comparisons in a filter": lambda n: client.find_trials(" or ".join(["hparams.x = 1"] * n)),
    "Levels of parentheses and `not`": lambda n: client.find_trials("not " * n + "id = 1"),
    "Fields to sort by": lambda n: client.find_trials(sort_by=[f"hparams.x{i}" for i in range(n)]),
    "Columns in a list of the pages or the REST API": list_columns,
    "Size of an entry, without a file's content": import_entry,
    "Rows in an entry": import_rows,
}
ATTEMPT = f"/api/v1/attempts/{uuid.UUID(int=1)}"
BODIES = {
    "Body of a request": "/api/v1/users",
    "Body that carries a config": "/api/v1/store/host.inspect",
    "Body that begins or ends a remote run": f"{ATTEMPT}/ending",
    "Body that carries a journal": f"{ATTEMPT}/journals",
}
REQUESTS = {
    "Body of the login form": lambda http, n: http.post("/login", content="token=".ljust(n, "x")),
    "Characters in a path": lambda http, n: http.get("/api/v1/trials/".ljust(n - 1, "0") + "1"),
    "Rows in a page of a list": lambda http, n: http.get(f"/api/v1/trials?limit={n}"),
    "Lines in a page of a log": lambda http, n: http.get(f"/api/v1/trials/1/logs?limit={n}"),
    "Trials in a chart": lambda http, n: http.get("/api/v1/curves?name=loss" + "&trial=1" * n),
    "Metrics in a chart": lambda http, n: http.get("/api/v1/curves?trial=1" + "&name=loss" * n),
    "Points in a chart's curve": lambda http, n: http.get(
        f"/api/v1/curves?trial=1&name=loss&points={n}"
    ),
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_row_of_the_page_is_tried():
    assert STATED.keys() == {*ATTEMPTS, *BODIES, *REQUESTS}


@pytest.mark.parametrize("what", ATTEMPTS)
def test_a_limit_is_met_and_one_more_is_refused(what):
    ATTEMPTS[what](limit_on(what))
    with pytest.raises((UndeterredError, ValueError)) as refusal:
        ATTEMPTS[what](limit_on(what) + 1)
    assert names_the_limit(str(refusal.value), what)
    assert len(str(refusal.value)) < 500


def test_a_grid_that_could_never_be_listed_is_refused():
    with pytest.raises(UndeterredError, match=STATED["Points in a grid"]):
        plan_grid(*[10**15] * 100)


def announce(server, path, size):
    """With no token and none of the body: 401 says that its size has passed."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", path, headers={"Content-Length": str(size)})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_the_servers_limits_are_met_and_one_more_is_refused(home):
    log()
    with Server(home) as server:
        for what, path in BODIES.items():
            assert announce(server, path, limit_on(what))[0] == 401, what
            status, message = announce(server, path, limit_on(what) + 1)
            assert status == 413 and names_the_limit(message, what), message
        for what, request in REQUESTS.items():
            met, past = (request(server.http, limit_on(what) + more) for more in (0, 1))
            assert (met.status_code, past.status_code) == (
                (401, 413) if "login" in what else (200, 400)
            ), what
            assert names_the_limit(past.json()["error"], what), past.text


def test_a_call_with_a_name_past_the_limit_records_nothing_and_takes_no_step():
    too_long = name_of(limit_on("Name of a metric") + 1)
    with undeterred.init(capture=False) as run:
        with pytest.raises(ValueError, match="limit"):
            run.log({"first": 1, too_long: 2})
        run.log({"loss": 3})
    with core.init() as context:
        for report in (
            lambda: context.train.report_validation_metrics(1, {"first": 1, too_long: 2}),
            lambda: context.train.report_training_metrics(1, {"first": 1}, [{too_long: 2}]),
            lambda: context.train.report_metrics(too_long, 1, {"first": 1}),
        ):
            with pytest.raises(ValueError, match=STATED["Name of a metric"]):
                report()
        context.train.report_validation_metrics(1, {too_long[:-1]: 4})
    assert client.get_trial(1).series_names() == [("training", "loss")]
    assert client.get_trial(1).series("loss").step.tolist() == [0]
    assert client.get_trial(2).series_names() == [("validation", too_long[:-1])]


def test_a_trial_class_fails_with_the_limit_on_names(project):
    project.write(
        "trial.py",
        f"""
        from undeterred import util
        from undeterred.harness.noop import NoOpController, NoOpTrial

        class Wordy(NoOpController):
            def train_for_step(self, step_id, num_batches):
                batch = {{"x" * {limit_on("Name of a metric") + 1}: 1}}
                return self._answer(util.make_metrics(num_batches, [batch] * num_batches))

        class Trial(NoOpTrial):
            trial_controller_class = Wordy
        """,
    )
    ended = project.run(entrypoint="trial:Trial", check=False)
    assert ended.returncode == 1
    assert f"the limit is {STATED['Name of a metric']}" in ended.stdout + ended.stderr


def test_a_longer_name_that_was_journaled_already_is_read_whole():
    name = name_of(2 * limit_on("Name of a metric"))
    with undeterred.init(capture=False) as run:
        run._recorder.append(records.Scalars("training", 1, 1.0, {name: 0.5}))
    assert client.get_trial(1).series_names() == [("training", name)]
    assert client.get_trial(1).series(name).value.tolist() == [0.5]
