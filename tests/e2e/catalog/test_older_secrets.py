"""A store or an archive that holds secrets in the clear gives none away, and still resumes.

released/make_with_secrets.py tells what is where. Each secret begins with `Planted`.
"""

import contextlib
import gzip
import json
import re
import socket
import tarfile
import zlib
from pathlib import Path

import httpx
import pytest
import zstandard
from server_support import Server
from store_contract import LOCAL
from support import local_store, printed, undeterred

from undeterred import client
from undeterred.catalog import schema
from undeterred.catalog.entities.users import Role
from undeterred.doctor.examination import examine
from undeterred.errors import UndeterredError
from undeterred.storage.masked_files import FileMask
from undeterred.system.event_framing import framed
from undeterred.system.home import Home

MASK = "********"
PLACES = ("Hparam", "Data", "Variable", "Entrypoint", "Module", "Dotenv")
HAS_THE_TRUE_ONES = f"has { {p: zlib.crc32(f'Planted{p}7q3z9x'.encode()) for p in PLACES} }"


@pytest.fixture
def older(home, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "released" / "with-secrets.tgz") as tar:
        tar.extractall(home.parent, filter="data")
    monkeypatch.setattr(socket, "gethostname", lambda: "example")  # Where its last script died.
    return home


def planted(content):
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    elif content.startswith(b"undeterred archive"):
        content = (
            zstandard.ZstdDecompressor().decompressobj().decompress(content.split(b"\n", 1)[1])
        )
        for start in (found.start() for found in re.finditer(b"\x1f\x8b\x08", content)):
            with contextlib.suppress(zlib.error):
                content += zlib.decompressobj(31).decompress(content[start:])
    return set(re.findall(rb"Planted(\w+?)7q3z9x", content))


def planted_under(folder):
    found = {path: planted(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}
    return {str(path.relative_to(folder)): places for path, places in found.items() if places}


def read_with_the_client(folder):
    """Download all that there is, and return the rest as text."""
    seen = []
    for experiment in client.list_experiments():
        seen += [experiment.config, experiment.download_code(folder)]
        for trial in experiment.list_trials():
            seen += [vars(trial), trial.provenance, [*trial.logs()], [*trial.iter_metrics()]]
            trial.download_files(folder / f"work-{trial.id}", include_code=True)
            for checkpoint in trial.list_checkpoints():
                seen += [checkpoint.training, checkpoint.download(folder / checkpoint.uuid)]
    artifact = client.get_trial(1).artifact("used")
    seen += [artifact.metadata, artifact.load(), client.find_trials().to_csv()]
    seen += [client.get_trial(1).table("used", "all"), client.get_trial(1).diff(4)]
    client.export_experiments([1, 2, 3, 4], folder / "archive")
    return repr(seen).encode()


def test_no_route_gives_a_secret_away(older, tmp_path, monkeypatch):
    store = local_store()
    store.refresh()
    stored = planted_under(older)
    assert len(set().union(*stored.values())) == 13
    checkpoints = [row for one in range(1, 5) for row in store.checkpoints.of_experiment(one)]
    values = {"experiment_id": range(1, 5), "trial_id": range(1, 6), "media_id": [1]}
    values["uuid"] = [row.uuid for row in checkpoints]
    query = {"trial": [1, 2, 4], "old": 1, "new": 4, "name": "used"}
    member = store.users.create("bo", Role.MEMBER)

    with Server(older) as server:
        http = httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {member}"})
        answers = {}
        for route, methods in http.get("/openapi.json").json()["paths"].items():
            names = re.findall(r"{(\w+)}", route)
            if "get" in methods and set(names) <= values.keys():
                for value in values[names[0]] if names else [""]:
                    path = re.sub(r"{\w+}", str(value), route)
                    answers[path] = http.get(path, params=query)
        assert sum(answer.is_success for answer in answers.values()) > 100
        assert not [path for path, answer in answers.items() if answer.is_server_error]
        assert not {path: p for path, answer in answers.items() if (p := planted(answer.content))}

        def get(route, **query):
            return http.get(f"/api/v1/{route}", params=query)

        script = checkpoints[-1].uuid
        for route, folder in [
            ("experiments/1/code/download", ""),
            ("trials/1/files/download", ""),
            (f"checkpoints/{script}/download", "code/"),
        ]:
            assert get(route, path=f"{folder}.env").status_code == 404
            assert get(route, path=f"{folder}.ssh/id_ed25519").status_code == 404
        code = get("experiments/1/code/download", path="settings.py")
        assert code.text == f'API_KEY = "{MASK}"\n'
        assert get("trials/1/files/download", path="used.txt").text == " ".join([MASK] * 6)
        assert get("trials/1/files/download", path="long.log").text[-10:] == f"x\n{MASK}"
        assert server.get("trials/1")["hparams"] == {"hf_token": MASK, "pool_token": "cls"}

        # Neither a filter, a sort nor a search tells a right guess from a wrong one.
        assert server.get("trials", filter='hparams.hf_token contains "Planted"')["total"] == 0
        assert server.get("trials", filter='hparams.hf_token contains "****"')["total"] == 3
        assert server.get("experiments", filter='hparams.openai_key > "A"')["total"] == 0
        for view, order in [(store, [3, 2]), (store.masked, [2, 3])]:
            page = view.finder.page(experiment_id=2, sort_by=["-hparams.hf_token"])
            assert [trial.id for trial in page.trials] == order
        search = server.get("trials/1/logs", search="planted", limit=1)
        assert (search["lines"], search["more"]) == ([], False)
        assert len(server.get("trials/1/logs", search="connecting")["lines"]) == 1

        monkeypatch.setenv("UNDETERRED_URL", server.url)
        monkeypatch.setenv("UNDETERRED_TOKEN", member)
        assert not planted(read_with_the_client(tmp_path / "got"))
    assert not planted_under(tmp_path / "got")
    first = tmp_path / "got" / checkpoints[0].uuid
    assert (first / "weights.bin").read_bytes() == bytes(range(256))
    assert json.loads((first / "args.json").read_text()) == dict.fromkeys(PLACES, MASK)
    now = planted_under(older)
    assert all(now[name] == places for name, places in stored.items() if "catalog" not in name)


def test_an_export_is_sound_and_the_original_resumes(older, tmp_path, monkeypatch):
    assert not planted(read_with_the_client(tmp_path / "got"))
    assert not planted_under(tmp_path / "got")
    said = undeterred("resume", 1)
    assert not planted((said.stdout + said.stderr).encode())
    assert printed(1).count(HAS_THE_TRUE_ONES) == 2

    monkeypatch.setenv("UNDETERRED_HOME", str(tmp_path / "other"))
    client.import_experiments(tmp_path / "got" / "archive")
    assert not planted_under(tmp_path / "other")
    assert not problems(tmp_path / "other")
    with pytest.raises(UndeterredError, match="hidden value"):
        client.get_experiment(1).activate()  # It must not train with masks in their place.


def test_an_older_archive_leaves_its_secrets_in_the_vault_and_resumes(older, tmp_path, monkeypatch):
    assert len(planted((tmp_path / "old.undeterred").read_bytes())) == 13
    monkeypatch.setenv("UNDETERRED_HOME", str(new := tmp_path / "new"))
    assert [one.id for one in client.import_experiments(tmp_path / "old.undeterred")] == [1, 2, 3]
    assert {Path(name).parts[0] for name in planted_under(new)} == {"secrets"}
    assert not problems(new)
    undeterred("resume", 1)
    assert printed(1).count(HAS_THE_TRUE_ONES) == 2


def test_a_checkpoint_is_imported_without_its_secrets(older, tmp_path, monkeypatch):
    row = local_store().checkpoints.of_trial(2)[-1]
    assert len(set().union(*planted_under(older / row.location).values())) == 7
    monkeypatch.setenv("UNDETERRED_HOME", str(new := tmp_path / "new"))
    client.import_checkpoints(older / row.location)
    assert client.get_trial(1).hparams == {"hf_token": MASK}
    assert not planted_under(new)


def test_a_fork_of_an_older_trial_is_masked_too(older, tmp_path):
    fork = client.get_trial(2).fork(2, ["searcher.max_length.batches=4"], activate=False)
    client.export_experiments(fork.experiment_id, tmp_path / "archive")
    assert not planted((tmp_path / "archive").read_bytes())


def test_retention_returns_an_older_trials_checkpoints_masked(older):
    store = local_store()
    store.refresh()
    config = store.catalog.experiment(1).config
    config["checkpoint_storage"] |= {"save_trial_best": 0, "save_trial_latest": 0}
    with store.database.writing() as connection:
        connection.execute(schema.experiments.update().filter_by(id=1).values(config=config))
        connection.execute(schema.trials.update().filter_by(id=1).values(state="COMPLETED"))

    (deleted,) = store.masked.retention.apply(1, has_ended=True)

    assert deleted.validation["by"] == MASK
    assert "weights.bin" in deleted.files


def test_an_older_log_can_be_read_without_its_code(older):
    local_store().refresh()
    for path in (older / "snapshots").glob("*.gz"):
        path.write_bytes(b"damaged")
    assert f"connecting with {MASK} {MASK}" in "".join(client.get_trial(1).logs())


@pytest.mark.parametrize("catalog", LOCAL)
def test_no_filter_finds_a_secret_in_a_name_or_a_number(catalog, request, tmp_path):
    if catalog == "postgres":
        request.getfixturevalue("catalog_in_postgres")
    store = local_store()
    experiment = store.catalog.create_experiment({"name": "run --api-key=PlantedName7q3z9x"})
    hparams = {"hf_token": "PlantedHparam7q3z9x", "password": 47110815}
    trial = store.catalog.add_trial(experiment, 0, hparams, 1)
    with store.database.writing() as connection:
        connection.execute(schema.experiments.update().values(masked=None))
    assert client.get_trial(trial).hparams == {"hf_token": MASK, "password": MASK}
    guesses = 'hparams.hf_token contains "P"', "hparams.password > 5", 'name contains "Planted"'
    for guess in guesses:
        assert store.finder.page(guess).total == 1
        assert not client.find_trials(guess, sort_by="hparams.password")
    client.export_experiments(experiment, tmp_path / "archive")
    assert not planted((tmp_path / "archive").read_bytes())


def problems(root):
    return list(examine(Home(root), lambda items, _: items))


def test_data_keeps_what_only_looks_like_a_secret():
    mask = FileMask(frozenset({"hunter2-7q3z9x"}))
    row = b'{"key": "a3f9c0d2e1b4457788", "token": "x9Yz-81k2Lm4"}\n'
    assert mask.content("predictions.jsonl", row) == row
    assert b"x9Yz" not in mask.content("training_args.json", row)
    assert mask.content("rows.csv", b"a,hunter2-7q3z9x\n") == f"a,{MASK}\n".encode()
    events = framed(b"one") + framed(b"with hunter2-7q3z9x")
    assert mask.content("events.out.tfevents.1", events) == framed(b"one") + framed(
        b"with " + b"*" * 14
    )
