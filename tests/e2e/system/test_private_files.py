import ast
import json
import os
import shutil
import subprocess
import sys

import pytest
import tomllib
from ruamel.yaml import YAML

from undeterred import client, core, init
from undeterred.errors import InvalidExperimentException
from undeterred.storage import private_files, snapshot
from undeterred.system.home import Home
from undeterred.system.masking import MASK
from undeterred.system.secrets import Secrets

TOKEN = "hf_" + "a1B2c3D4" * 4
PLAIN = "of-no-shape-" + "7731"
KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n-----END-----\n"


def stored(project, home, known=(), includes=()):
    listing = snapshot.list_code(project.folder, includes)
    withheld = private_files.withhold(listing, known)
    name = snapshot.save(Home(home), listing)
    return name, dict(snapshot.read(Home(home), name, bool)), withheld


def holders(folder, *secrets):
    found = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in found if any(s.encode() in path.read_bytes() for s in secrets)]


def test_credential_files_stay_out_and_other_files_are_masked_and_still_parse(
    project, home, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERVICE_PASSWORD", "from-the-shell-42")
    project.write(".env", f"OPENAI_API_KEY={PLAIN}\nDATA=/data/images\n")
    project.write(".env.example", "OPENAI_API_KEY=\n")
    project.write("deploy/.ssh/config", "Host *\n")
    project.write("deploy/server.pem", KEY)
    (tmp_path / ".netrc").write_text("machine example.org login me password netrc-word-91\n")
    (project.folder / "login").symlink_to(tmp_path / ".netrc")
    (project.folder / "args.pkl").write_bytes(b"\x80\0" + PLAIN.encode())
    project.write(".pgpass", "# host:port\ndb:5432:*:me:pg-word-92\n")
    project.write("hf_token.txt", "bare-word-93\n")
    project.write("data.csv", "a,/data/images\n")
    project.write("large.log", "a line\n" * 700_000 + PLAIN)
    project.write("settings.py", f'KEY = "{TOKEN}"\ntoken = tokenizer(x)\nOTHER = "{PLAIN}"\n')
    project.write("a.toml", 'a = "from-the-shell-42"\n')
    project.write("a.json", json.dumps({"db": {"password": "pw-73310042"}, "a": f"x: {PLAIN}, y"}))
    project.write(
        "a.yaml",
        f"""
        hf_token: {TOKEN}  # Mine.
        flow: {{a: {PLAIN}, b: [{PLAIN}, it's, 'x: {PLAIN}, y'], c: {PLAIN}/path}}
        list:
          - given-in-config-5
          - A={PLAIN}
          - {PLAIN} and more
        anchored: &a {PLAIN}
        """,
    )
    cell = {"source": ["import os\n", 'password = "in-a-cell-only-3"\n', "print(1)"]}
    project.write("a.ipynb", json.dumps({"cells": [cell, {"text": "in-a-cell-only-3"}]}, indent=1))

    _, code, withheld = stored(project, home, ["given-in-config-5"], [tmp_path / ".netrc"])

    left_out = {".env", ".netrc", "login", "args.pkl", "deploy/.ssh/config", "deploy/server.pem"}
    left_out |= {".pgpass", "hf_token.txt"}
    masked = {"large.log", "settings.py", "a.toml", "a.json", "a.yaml", "a.ipynb"}
    assert code.keys() == {*masked, ".env.example", "data.csv", private_files.MANIFEST}
    assert withheld.files.keys() == left_out | masked
    assert withheld.files["a.yaml"] == (project.folder / "a.yaml").read_bytes()
    assert {TOKEN, PLAIN, "netrc-word-91", "pg-word-92", "bare-word-93"} <= withheld.texts
    assert "from-the-shell-42" in withheld.texts
    for secret in (TOKEN, PLAIN, "from-the-shell", "given-in-config", "in-a-cell", "73310042"):
        assert [name for name, content in code.items() if secret.encode() in content] == []
    assert ast.parse(code["settings.py"])
    assert b"token = tokenizer(x)" in code["settings.py"]
    assert tomllib.loads(code["a.toml"].decode()) == {"a": MASK}
    assert json.loads(code["a.json"]) == {"db": {"password": MASK}, "a": f"x: {MASK}, y"}
    assert json.loads(code["a.ipynb"])["cells"][1] == {"text": MASK}
    assert YAML(typ="safe").load(code["a.yaml"]) == {
        "hf_token": MASK,
        "flow": {"a": MASK, "b": [MASK, "it's", f"x: {MASK}, y"], "c": f"{MASK}/path"},
        "list": [MASK, f"A={MASK}", f"{MASK} and more"],
        "anchored": MASK,
    }


def test_any_experiments_config_is_masked_however_its_file_spells_a_secret(project, home):
    lines = [
        "\ufeffsearcher: {}",
        "data:",
        "  password: 'it''s planted-1'",
        '  api_key: "pl\\x61nted-2"',
        "  secret: >-",
        "    planted-3",
        "    planted-4",
        "hyperparameters:",
        "  hf_token:",
        "    vals:",
        "      - planted-5",
    ]
    (project.folder / "a.yaml").write_bytes("\r\n".join(lines).encode())
    choices = {"hf_token": {"vals": ["planted-6"]}}
    project.write("b.json", json.dumps({"hyperparameters": choices, "searcher": {}}))
    name, code, _ = stored(project, home)
    assert [name for name, content in code.items() if b"nted-" in content] == []
    assert YAML(typ="safe").load(code["a.yaml"]) == {
        "searcher": {},
        "data": dict.fromkeys(("password", "api_key", "secret"), MASK),
        "hyperparameters": {"hf_token": {"vals": [MASK]}},
    }
    assert private_files.completed(Home(home), name, Secrets()) == Secrets()


def test_a_scripts_masked_code_is_run_with_its_own_files_while_they_are_the_same(
    project, home, tmp_path, caplog
):
    true = project.write("settings.py", f'API_KEY = "{PLAIN}"\nRATE = 1\n').read_text()
    snapshot.extract(Home(home), stored(project, home)[0], code := tmp_path / "saved")
    lent = private_files.runnable(code, {}, str(project.folder))
    assert (lent / "settings.py").read_text() == true
    assert not holders(code, PLAIN)
    project.write("settings.py", true.replace("= 1", "= 2"))
    assert private_files.runnable(code, {}, str(project.folder)) == code
    assert f"settings.py, {MASK} stands for a secret" in caplog.text


def test_missing_originals_are_named_and_can_be_given_again(project, home, tmp_path, monkeypatch):
    project.write(".env", f"HF_TOKEN={TOKEN}\n")
    project.write("settings.py", f'KEY = "{TOKEN}"\nRATE = 1\n')
    project.write("config.yaml", f"searcher: {{}}\ndata: {{hf_token: {TOKEN}}}\n")
    name, _, withheld = stored(project, home)
    with pytest.raises(InvalidExperimentException, match=r"needs \.env, settings\.py, which"):
        private_files.completed(Home(home), name, Secrets())

    monkeypatch.setenv(private_files.FOLDER_VARIABLE, str(project.folder))
    assert private_files.completed(Home(home), name, Secrets()) == withheld
    project.write("settings.py", f'KEY = "{TOKEN}"\nRATE = 2\n')
    with pytest.raises(InvalidExperimentException, match=r"needs settings\.py, which"):
        private_files.completed(Home(home), name, Secrets())

    snapshot.extract(Home(home), name, tmp_path / "downloaded")
    with pytest.raises(InvalidExperimentException, match=r"settings\.py must have the true"):
        client.create_experiment(project.config(), tmp_path / "downloaded", paused=True)


@pytest.mark.parametrize(
    "executor", ["local", *(pytest.param(n, marks=pytest.mark.cluster) for n in ("ray", "slurm"))]
)
def test_each_attempt_finds_the_true_files_and_leaves_none(project, home, executor, request):
    if executor != "local":
        request.getfixturevalue(f"{executor}_cluster")
    (project.folder / ".env").write_bytes(f"HF_TOKEN={TOKEN}\nDB_PASSWORD=é-1234567\n".encode("l1"))
    project.write("lib/settings.py", f'API_KEY = "{PLAIN}"\n')
    project.write("run.sh", f"#!/bin/sh\n# {PLAIN}\nexec python train.py\n").chmod(0o755)
    project.write("notes.txt", "submitted\n")
    project.write(
        "train.py",
        """
        import os, sys
        from lib import settings
        from undeterred import get_cluster_info
        names = (".env", "lib/settings.py", "run.sh")
        print("seen", len(open(".env", "rb").read()), settings.API_KEY[::-1],
              *(oct(os.stat(name).st_mode)[-3:] for name in names))
        with open("notes.txt", "a") as notes:
            notes.write("attempt\\n")
        with open(".netrc", "w") as netrc:
            netrc.write("machine example.org login me password its-own")
        sys.exit(get_cluster_info().trial._trial_run_id < 2)
        """,
    )
    env = {name: value for name, value in os.environ.items() if "DONTWRITE" not in name}
    settings = {"entrypoint": "./run.sh", "max_restarts": 1, "searcher": {"max_length": 1}}
    done = project.run("--executor", executor, env=env, **settings)

    said = done.stdout + done.stderr
    assert said.count("Kept private") == 1
    assert "only trials will see: .env, lib/settings.py, run.sh" in said
    assert said.count(f"seen {len(TOKEN) + 32} {PLAIN[::-1]} 600 600 700") == 2
    assert {path.parent.name for path in holders(home, TOKEN, PLAIN)} == {"secrets"}
    assert (home / "trials/1/work/notes.txt").read_text().endswith("attempt\n")
    modes = [path.stat().st_mode & 0o777 for path in home.glob("trials/1/work/.netrc")]
    assert modes == ([] if executor == "ray" else [0o600])


def test_a_script_may_keep_its_keys_in_a_module_named_secrets(project, home):
    project.write("secrets.py", f'API_KEY = "{PLAIN}"')
    project.write("train.py", "import secrets, undeterred\nundeterred.init().log({'loss': 1})")
    subprocess.run([sys.executable, "train.py"], cwd=project.folder, check=True)
    assert not holders(home, PLAIN)


def test_a_copy_of_a_secret_that_no_attempt_needs_is_removed(project):
    for name, text in {".netrc": TOKEN, "a/.env": "A=1", "notes.txt": TOKEN}.items():
        project.write(name, text)
    private_files.lock_away(project.folder, [TOKEN])
    assert {path.name for path in project.folder.rglob("*")} == {"a", ".env", "notes.txt"}


def test_a_folder_that_a_script_stores_leaves_its_credentials_behind(project, caplog):
    project.write("secrets/weights", "w")
    project.write("secrets/.env", f"HF_TOKEN={TOKEN}\n")
    with init() as run:
        run.log_artifact("folder", project.folder)
    with core.init() as context:
        uuid = context.checkpoint.upload(project.folder, {"steps_completed": 1})
    assert not holders(Home.from_environment().root, TOKEN)
    assert "secrets/weights" in client.get_checkpoint(uuid).resources
    assert caplog.text.count(".env holds secrets") == 2


LIST_CODE = """
    import json, sys
    from undeterred.storage import script_code
    print(json.dumps([name for name in script_code.list_code().sources if name[-1] != "/"]))
"""


def listed(*command, **options):
    return set(json.loads(subprocess.check_output([sys.executable, *command], **options)))


def test_a_scripts_code_is_what_it_imports_and_what_git_does_not_ignore_beside_it(project):
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    project.write(".gitignore", "local_*\n*.csv\nout/\n")
    project.write(
        "jobs/train.py",
        f"""
    import sys
    sys.path.append(".")
    import lib.model
    def later():
        import local_settings
    {LIST_CODE}""",
    )
    kept = ["config.yaml", "local_settings.py", "sub/vocab.txt", "tracked.csv"]
    others = ["local_unused.py", "table.csv", "out/log.txt", ".cache/x", "venv/pyvenv.cfg"]
    for name in (*kept, *others, *(f"images/{number}.png" for number in range(300))):
        project.write(f"jobs/{name}", "")
    subprocess.run(["git", "add", "-f", "jobs/tracked.csv"], cwd=project.folder, check=True)
    project.write("jobs/weights.bin", "0" * 2**21)
    project.write("lib/model.py", "def build():\n    from . import layers\n")
    for name in ("lib/layers.py", "lib/sizes.json", "unrelated.txt", "other/train.py"):
        project.write(name, "")

    library = {"lib/model.py", "lib/layers.py", "lib/sizes.json"}
    assert listed("jobs/train.py", cwd=project.folder) == {"train.py", *kept, *library}
    as_module = {f"jobs/{name}" for name in ("train.py", *kept) if "local" not in name}
    assert listed("-m", "jobs.train", cwd=project.folder) == as_module | library

    shutil.rmtree(project.folder / ".git")
    project.write("jobs/.gitignore", "local_*\n*.csv\nout/\n")
    without_git = {"train.py", ".gitignore", *kept[:-1], *library}
    assert listed("jobs/train.py", cwd=project.folder) == without_git

    at_home = {**os.environ, "HOME": str(project.folder / "jobs")}
    assert listed("jobs/train.py", cwd=project.folder, env=at_home) == {
        *("train.py", "config.yaml", "local_settings.py", *library)
    }
