"""A value that is masked anywhere in a run is masked everywhere, whichever comes first."""

import os
import subprocess
import sys

from support import printed

from undeterred import client
from undeterred.system.masking import MASK

# The secrets are put together from parts, so the script itself holds none.
INIT_FIRST = """
    import argparse, json, os, pathlib, shutil, time, urllib.parse
    import dotenv, undeterred, settings

    hush = lambda name: f"hush/{name}+1"
    config = {"lr": 0.1, "access_token": hush("hparam"), "pool_token": "cls"}
    from_file = dotenv.dotenv_values()["service_password"]
    early, _ = argparse.ArgumentParser().parse_known_args()
    run = undeterred.init(
        name=f"with {hush('hparam')}", description=from_file, tags=[from_file], hparams=config,
        capture={"resources": False},
    )
    time.sleep(0.5)  # As an import would take, while git is asked.
    parser = argparse.ArgumentParser()
    parser.add_argument("-p", "--password", dest="word")
    parser.add_argument("--login", dest="db_password")
    parser.add_argument("--api_key", default=hush("default"))
    parser.add_argument("--hf_token")
    parser.add_argument("--user")
    args = parser.parse_args()
    run.log_hparams({"client_secret": settings.UNTELLING})
    os.environ["CHANGED_TOKEN"] = hush("changed")
    assert run.hparams["access_token"] == config["access_token"] == hush("hparam")

    every = [hush("hparam"), args.word, args.api_key, args.hf_token, from_file, hush("changed")]
    every += [settings.UNTELLING]
    print(args)
    print(config)
    print(*every, json.dumps(every), urllib.parse.urlencode({"q": every[0]}))
    print("the admin is in")
    run.log({"loss": 1})
    run.set_metadata({"seen": every})
    run.add_tags(every[1])
    run.log_table("all", "all", {"seen": every})
    run.log_artifact("all", {"seen": every}, metadata={"seen": every})
    for journal in pathlib.Path(os.environ["UNDETERRED_HOME"]).rglob("*.journal"):
        shutil.copy(journal, journal.parent.parent / "before-ingestion")
    raise ValueError(every)
"""


def stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_secrets_that_are_named_only_after_init_are_never_stored(project, home):
    script = project.write("train.py", INIT_FIRST)
    project.write("settings.py", "UNTELLING = ''\n")
    git = ["git", "-C", project.folder, "-c", "user.name=A", "-c", "user.email=a@b.invalid"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "First"]):
        subprocess.run([*git, *step], check=True)
    project.write("settings.py", "UNTELLING = 'hush/diff+1'\n")
    (project.folder / ".env").write_bytes(b"A=1\r\nservice_password='hush/dotenv+1' # Mine.\r\n")
    arguments = "-phush/short+1 --hf hush/abbreviated+1 --login admin --user admin"
    done = subprocess.run(
        [sys.executable, script, *arguments.split()],
        env={**os.environ, "CHANGED_TOKEN": "its-first-value"},
        capture_output=True,
        text=True,
    )
    assert "ValueError: ['hush/hparam+1', 'hush/short+1'" in done.stderr
    assert (home / "before-ingestion").exists()
    assert b"hush/" not in stored_bytes(home) and b"hush%2F" not in stored_bytes(home)

    trial = client.get_trial(1)
    parsed = dict.fromkeys(["word", "db_password", "api_key", "hf_token"], MASK)
    given = {"lr": 0.1, "access_token": MASK, "pool_token": "cls", "client_secret": MASK}
    assert trial.hparams == {**given, "args": {**parsed, "user": "admin"}}
    shown = f"-p{MASK} --hf {MASK} --login {MASK} --user admin"
    assert trial.provenance["command"]["argv"][1:] == shown.split()
    assert f"+UNTELLING = '{MASK}'" in trial.provenance["git"]["diff"]
    arguments, config, _, prose = printed(1)[:4]
    assert f"db_password='{MASK}'" in arguments and "user='admin'" in arguments
    assert config == str({"lr": 0.1, "access_token": MASK, "pool_token": "cls"})
    assert prose == "the admin is in"
    assert trial.metadata == {"seen": [MASK] * 7}
    assert "hush" not in str(list(trial.iter_logs()))


def test_a_script_with_no_secret_in_sight_loses_nothing_to_an_early_kill(project):
    source = """
        import os, time, undeterred.client
        run = undeterred.init(capture={"resources": False, "packages": False})
        while "git" not in undeterred.client.get_trial(1).provenance:
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    script = project.write("train.py", source)
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    arguments = ["--model", "resnet50", "-e", "10", "fit"]
    assert subprocess.run([sys.executable, script, *arguments], timeout=60).returncode == -9
    provenance = client.get_trial(1).provenance
    assert provenance["command"]["argv"][1:] == arguments
    assert "+os.kill(os.getpid(), 9)" in provenance["git"]["diff"]


def test_a_function_that_was_given_a_secret_by_any_flag_hides_it(project, home):
    source = """
        import click, undeterred
        ID_KEY, secret = "Patient-ID", "meet at noon"
        @click.command()
        @click.option("-k", "--api-key")
        @click.argument("password")
        def main(api_key, password):
            undeterred.init(capture={"resources": False, "packages": False}).log({"a": 1})
            print(ID_KEY, secret, api_key, password)
        main()
    """
    script = project.write("train.py", source)
    subprocess.run([sys.executable, script, "-k", "hush-1", "hush-2"], check=True)
    assert printed(1) == [f"Patient-ID meet at noon {MASK} {MASK}"]
    assert b"hush-" not in stored_bytes(home)


def test_a_managed_trial_tells_its_node_of_the_secrets_that_only_it_knows(project):
    script = """
        import argparse, undeterred
        parser = argparse.ArgumentParser()
        parser.add_argument("--api_key", default="-".join(["hush", "default"]))
        args = parser.parse_args()
        print(args, flush=True)
        own = "-".join(["hush", "own"])
        with undeterred.init(hparams={"hub_token": own}):
            print(args.api_key, own, len(own))
    """
    project.write("train.py", script)
    project.run(entrypoint="python3 train.py")
    assert printed(1) == [f"Namespace(api_key='{MASK}')", f"{MASK} {MASK} 8"]
    assert client.get_trial(1).metadata == {"hparams": {"hub_token": MASK}}
