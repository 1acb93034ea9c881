"""A different secret in each place where users put one, and a search of every byte for them."""

import gzip
import hashlib
import io
import json
import os
import stat
import subprocess
import sys
import zipfile
import zlib

import httpx
import leak_search
import zstandard
from server_support import Server
from support import printed, undeterred

from undeterred import client


def made_up(*places):
    """No secret has a well-known shape, so only where it stands can give it away."""
    return {place: "Zq" + hashlib.sha256(place.encode()).hexdigest()[:26] for place in places}


MANAGED = made_up(
    *("hparam", "nested hparam", "choice", "data", "data url", "variable", "override", "callback"),
    *("inherited variable", "dotenv", "netrc", "ssh key", "service account", "source file"),
)
TRACKED = made_up(
    *("flag", "short flag", "default", "setting", "later setting", "environment", "loaded dotenv"),
    *("committed", "edited", "untracked key", "url", "header", "trainer's hparam"),
)
TRIAL = """
    import hashlib, json, os, pathlib

    import dotenv, torch, yaml
    import settings
    from undeterred import pytorch


    class Notify(pytorch.PyTorchCallback):
        def __init__(self, token):
            Notify.token = token


    class Trial(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.context = context
            self.model = context.wrap_model(torch.nn.Linear(1, 1))
            self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

        def build_training_data_loader(self):
            return [torch.ones(1, 1)] * 4

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch, epoch_idx, batch_idx):
            self.token = self.context.get_hparam("hf_token")  # State that a checkpoint would save.
            if batch_idx == 2:
                seen = self.secrets()
                print(seen, self.context.get_experiment_config())
                digests = {k: hashlib.sha256(v.encode()).hexdigest() for k, v in seen.items()}
                print("reached", json.dumps(list(digests.items())))
                if not os.path.exists("crashed"):
                    pathlib.Path("crashed").touch()
                    raise RuntimeError(f"refused: {self.token}")
            return {"loss": 1.0}

        def evaluate_batch(self, batch):
            return {"loss": 1.0}

        def secrets(self):
            hparams, data = self.context.get_hparams(), self.context.get_data_config()
            read = lambda name: pathlib.Path(name).read_text()
            assert yaml.safe_load(read("config.yaml"))["data"]["api_key"] == data["api_key"]
            return {
                "hparam": hparams["hf_token"],
                "nested hparam": hparams["database"]["password"],
                "choice": hparams["openai_key"],
                "data": data["api_key"],
                "data url": data["url"].split(":")[2].split("@")[0],
                "variable": os.environ["SERVICE_TOKEN"],
                "override": data["client_secret"],
                "callback": Notify.token,
                "inherited variable": os.environ["WANDB_API_KEY"],
                "dotenv": dotenv.dotenv_values(".env")["OPENAI_API_KEY"],
                "netrc": read(".netrc").split()[-1],
                "ssh key": read(".ssh/id_ed25519").split("\\n")[1],
                "service account": json.loads(read("keys/kaggle.json"))["key"],
                "source file": settings.API_KEY,
            }
"""
SCRIPT = """
    import argparse, json, os, sys

    import dotenv, torch
    import keys, undeterred
    from undeterred import pytorch

    given = json.load(open(os.environ["GIVEN"]))


    class Trial(pytorch.PyTorchTrial):
        def __init__(self, context):
            self.model = context.wrap_model(torch.nn.Linear(1, 1))
            self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

        def build_training_data_loader(self):
            return [torch.ones(1, 1)]

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch, epoch_idx, batch_idx):
            return {"loss": 1.0}

        def evaluate_batch(self, batch):
            return {"loss": 1.0}


    with pytorch.init(hparams={"global_batch_size": 1, "hf_token": given["trainer's hparam"]}) as c:
        print(c.get_hparams())
        pytorch.Trainer(Trial(c), c).fit(max_length=pytorch.Batch(2))

    config = {
        "pool_token": "cls",
        "access_token": given["setting"],
        "database": f"postgresql://ada:{given['url']}@127.0.0.1/data",
        "headers": {"Authorization": "Bearer " + given["header"]},
    }
    with undeterred.init(hparams=config, name="tracked") as run:
        parser = argparse.ArgumentParser()
        parser.add_argument("--hf_token")
        parser.add_argument("--api_key", default=given["default"])
        parser.add_argument("-p", "--password")
        parser.add_argument("--use_auth_token")
        args = parser.parse_args()
        run.hparams["secret_key"] = given["later setting"]
        dotenv.load_dotenv()
        print(args, sys.argv, config, dict(run.hparams), keys.API_KEY, keys.AUTH_TOKEN)
        print(os.environ["MY_TOKEN"], os.environ["DB_PASSWORD"], file=sys.stderr)
        run.log_table("settings", "all", [[name, str(value)] for name, value in config.items()])
        run.log({"loss": 0.5})
        raise RuntimeError(f"refused: {args.api_key}")
"""


def git(folder, *arguments):
    who = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "-C", folder, *who, *arguments], check=True, capture_output=True)


def private_key(body):
    kind = "OPENSSH PRIVATE KEY"
    return f"-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n"


def leaks_from(home, folder, secrets):
    """What the store holds outside its private folder, serves to a member, exports and prints."""
    trials = [trial.id for trial in client.find_trials()]
    checkpoints = [one for trial in trials for one in client.get_trial(trial).list_checkpoints()]
    assert checkpoints
    experiments = [experiment.id for experiment in client.list_experiments()]
    token = undeterred("user", "create", "ada", "--role", "member").stdout.split()
    bearer = {"Authorization": f"Bearer {max(token, key=len)}"}
    with Server(home) as server, httpx.Client(base_url=server.url, headers=bearer) as member:
        sources = list(
            leak_search.served(
                member,
                experiment_id=experiments,
                **dict.fromkeys(("trial_id", "trial", "old", "new"), trials),
                uuid=[checkpoint.uuid for checkpoint in checkpoints],
                folder=["work", "model_dir"],
                path=["", ".env", "code/.env", "config.yaml", "settings.py", "load_data.json"],
                name=["loss", "git.diff"],
                series=["training.loss"],
                media_id=[1],
                model_id=[1],
            )
        )
    assert any(b"class Trial" in b"".join(leak_search.unpacked(data)) for _, data in sources)
    undeterred("export", *experiments, "-o", folder / "all.undeterred")
    sources.append(("the export", (folder / "all.undeterred").read_bytes()))
    sources += [one for one in leak_search.stored(home) if not one[0].startswith("secrets/")]
    for path in (home, *home.glob("secrets/**/*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    return leak_search.leaks(secrets, sources)


def test_an_experiments_secrets_reach_its_trial_after_a_crash_and_go_nowhere_else(
    project, home, tmp_path
):
    s = MANAGED
    project.write("model_def.py", TRIAL)
    project.write("settings.py", "API_KEY = ''\n")
    project.write(".gitignore", ".env\n")
    git(project.folder, "init")
    git(project.folder, "add", ".")
    git(project.folder, "commit", "-m", "First")
    project.write("settings.py", f"API_KEY = '{s['source file']}'\n")
    project.write(".env", f'export OPENAI_API_KEY="{s["dotenv"]}"  # mine\r\n')
    project.write(".netrc", f"machine example.invalid login ada password {s['netrc']}\n")
    project.write(".ssh/id_ed25519", private_key(s["ssh key"]))
    project.write("keys/kaggle.json", json.dumps({"username": "ada", "key": s["service account"]}))
    config = project.write(
        "config.yaml",
        f"""
        entrypoint: model_def:Trial
        max_restarts: 1
        min_checkpoint_period: {{batches: 1}}
        searcher: {{name: grid, metric: loss, max_length: {{batches: 4}}}}
        hyperparameters:
          global_batch_size: 1
          pool_token: cls
          hf_token: {s["hparam"]}
          database: {{password: {s["nested hparam"]}}}
          openai_key: {{type: categorical, vals: [{s["choice"]}]}}
        data:
          api_key: {s["data"]}
          url: https://ada:{s["data url"]}@example.invalid/data
        environment:
          environment_variables: [SERVICE_TOKEN={s["variable"]}]
        callbacks:
          - class: model_def:Notify
            args: {{token: {s["callback"]}}}
        """,
    )

    result = undeterred(
        *("run", config, "--config", f"data.client_secret={s['override']}"),
        env={**os.environ, "WANDB_API_KEY": s["inherited variable"]},
    )

    reached = [line.split(" ", 1)[1] for line in printed(1) if line.startswith("reached")]
    expected = {place: hashlib.sha256(secret.encode()).hexdigest() for place, secret in s.items()}
    assert [dict(json.loads(line)) for line in reached] == [expected, expected]
    assert client.get_trial(1).hparams["pool_token"] == "cls"
    assert leak_search.leaks(s, [("run", (result.stdout + result.stderr).encode())]) == {}
    assert leaks_from(home, tmp_path, s) == {}


def test_a_scripts_secrets_are_neither_stored_nor_served(project, home, tmp_path):
    s = TRACKED
    project.write("keys.py", f"AUTH_TOKEN = '{s['committed']}'\nAPI_KEY = ''\n")
    project.write(".gitignore", ".env\n")
    git(project.folder, "init")
    git(project.folder, "add", ".")
    git(project.folder, "commit", "-m", "First")
    project.write("train.py", SCRIPT)
    project.write("keys.py", f"AUTH_TOKEN = '{s['committed']}'\nAPI_KEY = '{s['edited']}'\n")
    project.write(".env", f"DB_PASSWORD={s['loaded dotenv']}\n")
    project.write("deploy.pem", private_key(s["untracked key"]))
    (tmp_path / "given.json").write_text(json.dumps(s))

    flags = ["--hf_token", s["flag"], "-p", s["short flag"], "--use_auth_token", "True"]
    result = subprocess.run(
        [sys.executable, "train.py", *flags],
        cwd=project.folder,
        env={**os.environ, "MY_TOKEN": s["environment"], "GIVEN": str(tmp_path / "given.json")},
        capture_output=True,
    )

    on_the_terminal = leak_search.leaks(s, [("output", result.stdout + result.stderr)])
    assert on_the_terminal.keys() == s.keys() - {"untracked key"}, result.stderr.decode()
    hparams = client.get_trial(2).hparams
    assert (hparams["pool_token"], hparams["args"]["use_auth_token"]) == ("cls", "True")
    assert leaks_from(home, tmp_path, s) == {}


def test_the_search_finds_a_secret_under_every_layer_of_compression():
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", b"before" + zlib.compress(b"needle-" * 50))
    packed = b"header" + zstandard.compress(b"x" + gzip.compress(b"y" + zipped.getvalue() + b"z"))

    assert b"needle" not in packed
    found = leak_search.leaks({"there": "needle-needle", "absent": "thimble"}, [("packed", packed)])
    assert found == {"there": {"packed"}}
