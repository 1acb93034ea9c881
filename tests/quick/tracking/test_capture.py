import argparse
import importlib.metadata
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref

import psutil
import pytest
from support import printed, wait_until
from typer.testing import CliRunner

import undeterred
from undeterred import client
from undeterred.catalog.store import Store
from undeterred.cli.provenance import app
from undeterred.config import masked
from undeterred.config.loading import Draft
from undeterred.orchestration.executors import node
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise
from undeterred.service.submitting import submit
from undeterred.system.masking import MASK, Masker, without_credentials
from undeterred.tracking import capture
from undeterred.tracking.capture import git as repositories


def only(**on):
    return {**dict.fromkeys(capture.Switches._fields, False), **on}


def git(folder, *arguments, **options):
    command = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@b.invalid", *arguments]
    return subprocess.check_output(command, text=True, **options)


def commit_all(folder):
    git(folder, "init", "-q", "-b", "trunk")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "First")
    return git(folder, "rev-parse", "HEAD").strip()


def stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def show(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


SCRIPT = """
import argparse, logging, os, random, signal, sys, threading
import undeterred

logging.basicConfig(format="%(message)s")
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
for flag in ("--api-key", "--data", "--note", "--pad-token"):
    parser.add_argument(flag)
args = parser.parse_args()

random.seed(1)
state, stdout = random.getstate(), sys.stdout
undeterred.init(capture={"resources": False}).log({"x": 1})
for thread in threading.enumerate():
    if thread.name == "undeterred-origin":
        thread.join()
assert random.getstate() == state and sys.stdout is stdout
assert not {"torch", "tensorboard"} & set(sys.modules)

print(args.api_key, os.environ["HF_TOKEN"])
logging.warning("an early handler")
print("\\r10%", "\\r100%", sep="")
print("parent", end="")
if os.fork() == 0:
    print("child")
    sys.exit()
os.wait()
print(" again")
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_script_leaves_its_whole_record_and_no_secret(project, home, tmp_path):
    script, folder = project.write("train.py", SCRIPT), project.folder
    project.write("notes.txt", "one\n")
    commit = commit_all(folder)
    git(folder, "remote", "add", "origin", "https://me:hush-remote@example.invalid/a/b.git")
    project.write("notes.txt", "one\nhush-variable\n")
    project.write("new.txt", "")
    os.utime(script, (1, 1))  # `git diff` would now rewrite the index.
    index = (folder / ".git/index").read_bytes()
    flags = "--lr 0.1 --api-key hush-argument --note is-hush-variable --pad-token <pad> --data"
    done = subprocess.run(
        [sys.executable, "-u", script, *flags.split(), "s3://me:hush-url@bucket/x"],
        env={**os.environ, "HF_TOKEN": "hush-variable"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stdout.startswith("hush-argument hush-variable\n")
    assert b"hush" not in stored_bytes(home)

    trial = client.get_trial(1)
    assert trial.hparams["args"] == {
        "lr": 0.1,
        "api_key": MASK,
        "note": f"is-{MASK}",
        "pad_token": "<pad>",
        "data": f"s3://{MASK}@bucket/x",
    }
    assert sorted(printed(1)) == sorted([f"{MASK} {MASK}", "100%", "child", "parent again"])
    assert [r.text for r in Store().results.logs(1) if r.stream == "stderr"] == ["an early handler"]
    assert trial.packages["psutil"] == importlib.metadata.version("psutil")
    assert (folder / ".git/index").read_bytes() == index
    diff = git(folder, "diff", "HEAD").replace("hush-variable", MASK)
    assert trial.provenance["git"] == {
        "root": str(folder),
        "remote": "https://example.invalid/a/b.git",
        "branch": "trunk",
        "commit": commit,
        "diff": diff,
        "diff_masked": True,
        "untracked": ["new.txt"],
    }
    assert trial.provenance["command"]["argv"][:5] == [str(script), *flags.split()[:3], MASK]
    assert trial.provenance["command"]["folder"] == str(tmp_path)
    assert trial.provenance["machine"]["cpus"] == os.cpu_count()
    assert show("1", "--diff") == diff
    assert commit in show("1")
    assert json.loads(show("1", "--json"))["git"]["branch"] == "trunk"


def test_a_notebook_has_its_folders_repository_and_a_large_diff_is_an_artifact(
    project, monkeypatch
):
    folder = project.folder
    assert repositories.describe(folder, Masker()) is None
    git(folder, "init", "-q", "-b", "trunk")
    project.write("data.txt", "")
    unborn = repositories.describe(folder, Masker())
    assert (unborn["commit"], unborn["untracked"]) == (None, ["data.txt"])

    commit_all(folder)
    project.write("data.txt", "0123456789\n" * 50_000)
    monkeypatch.chdir(folder)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    with undeterred.init(capture=only(git=True)):
        pass
    assert client.get_trial(1).provenance["git"]["diff"] is None
    assert show("1", "--diff") == git(folder, "diff", "HEAD")


def test_runs_close_in_any_order_and_leave_nothing_patched():
    def state():
        write = vars(sys.stdout).get("write")
        return write, dict(vars(argparse.ArgumentParser)), list(sys.meta_path)

    before, chosen = state(), only(console=True, arguments=True, tensorboard=True, torch_save=True)
    first, second = undeterred.init(capture=chosen), undeterred.init(capture=chosen)
    print("both\nunfinished", end="")
    first.close()
    print(" at first")
    second.close()
    print("neither")
    assert printed(first.id) == ["both", "unfinished"]
    assert printed(second.id) == ["both", "unfinished at first"]
    assert state() == before


def test_threads_keep_their_lines_and_the_error_is_in_the_log():
    def talk(name):
        for _ in range(200):
            print(name, name)

    def script():
        with undeterred.init(capture=only(console=True)):
            threads = [threading.Thread(target=talk, args=name) for name in "ab"]
            for act in (threading.Thread.start, threading.Thread.join):
                list(map(act, threads))
            raise KeyError("gone")

    with pytest.raises(KeyError):
        script()
    assert sorted(printed(1)) == ["a a"] * 200 + ["b b"] * 200
    assert [r.text for r in Store().results.logs(1)].count("KeyError: 'gone'") == 1


def test_later_arguments_can_be_picked_and_a_failure_warns_once(caplog, monkeypatch):
    def fail(*_):
        raise RuntimeError("no")

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", default=1)
    parser.add_subparsers().add_parser("fit").set_defaults(act=commit_all)
    with undeterred.init(capture=only(arguments={"*": False, "lr": True, "act": True})):
        assert parser.parse_args(["--lr", "2", "fit"]).seed == 1
        monkeypatch.setattr("undeterred.tracking.capture.arguments._chosen", fail)
        assert parser.parse_args([]).lr is parser.parse_args([]).lr is None
    assert client.get_trial(1).hparams == {"args": {"lr": 2.0, "act": "commit_all"}}
    assert [r.levelno for r in caplog.records if "arguments" in r.message] == [logging.WARNING]


def test_resource_use_is_recorded_without_a_scalar_however_short_the_run():
    with undeterred.init(capture=only(resources=True)) as short:
        pass
    (memory,) = client.get_trial(short.id).series("process/memory_bytes", "system").value
    assert memory == pytest.approx(psutil.Process().memory_info().rss, rel=0.5)
    with undeterred.init(capture=only(resources=0.1)) as run:
        names = wait_until(client.get_trial(run.id).series_names)
    assert {("system", "cpu/percent"), ("system", "process/cpu_percent")} <= set(names)


def test_a_managed_trial_gets_the_same_record_once(project, home, monkeypatch):
    script = """
        import os, time, undeterred
        with undeterred.init() as run:
            print("token", os.environ["HF_TOKEN"])
            while not os.path.exists(os.environ["MEASURED"]):
                time.sleep(0.02)
    """
    project.write("train.py", script)
    commit = commit_all(project.folder)
    measured = home.parent / "measured"
    monkeypatch.setenv("HF_TOKEN", "hush-variable")
    monkeypatch.setenv("MEASURED", str(measured))
    monkeypatch.setattr(node, "_UNMEASURED_SECONDS", 0)
    override = "environment.registry_auth.password=hush-registry"
    monkeypatch.setattr(sys, "argv", ["undeterred", "run", "--config", override])
    draft = Draft.read(project.config(entrypoint="python3 train.py"), [override])
    store = Store()
    submit(store.home, draft, project.folder)

    def release():
        try:
            wait_until(lambda: wait_until(client.get_experiment(1).list_trials)[0].series_names())
        finally:
            measured.touch()

    threading.Thread(target=release).start()
    supervise(store, 1, Observer())
    trial = client.get_trial(1)
    assert printed(1) == [f"token {MASK}"]
    assert trial.provenance["git"]["commit"] == commit
    assert trial.provenance["command"]["argv"][-1] == override.replace("hush-registry", MASK)
    assert trial.provenance["machine"]["host"] == os.uname().nodename
    assert trial.series("process/memory_bytes", "system").value.min() > 0
    assert b"hush" not in stored_bytes(home)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"consol": False}, "did you mean console"),
        ({"resources": 0}, "resources must be True or False, or a number of seconds"),
        ({"git": "no"}, "git must be True or False, not 'no'"),
        ({"torch_save": [1]}, "a glob"),
    ],
)
def test_a_wrong_switch_is_named(setting, message):
    with pytest.raises(ValueError, match=message):
        capture.switches(setting)


def test_what_counts_as_a_secret():
    remote = "https://a:p@ss/w@host/r.git?token=x"
    assert without_credentials(remote, path_may_hold_at=False) == "https://host/r.git"
    assert without_credentials("git@host:a/b.git") == "git@host:a/b.git"
    variables = {}
    masker = Masker(variables)
    assert masker.text("https://h/f?v=1&sig=abc") == f"https://h/f?v=1&sig={MASK}"
    variables["LATE_TOKEN"] = "set after the start"
    assert masker.text("was set after the start") == f"was {MASK}"
    listed = ["A=1", "HF_TOKEN=abc", "B_TOKEN=$B"]
    shown = masked({"environment": {"environment_variables": listed}})["environment"]
    assert shown["environment_variables"] == ["A=1", f"HF_TOKEN={MASK}", "B_TOKEN=$B"]
    assert listed[1] == "HF_TOKEN=abc"


def test_looking_for_arguments_keeps_no_variable_alive_and_takes_none_away():
    def main():
        model = threading.Event()
        alive = weakref.ref(model)
        with undeterred.init(capture=only(arguments=True)):
            del model
            return alive()

    lr = 0.1
    settings = locals()
    assert main() is None
    assert settings["lr"] == lr
