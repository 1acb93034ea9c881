"""A config's secrets reach its trials, and no stored byte outside the owner's file holds one."""

import contextlib
import json

import pytest
from support import printed

from undeterred import client, search
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config import load_config
from undeterred.config.loading import Draft
from undeterred.errors import ForbiddenException, UndeterredError
from undeterred.orchestration import continuing, control
from undeterred.orchestration.submitting import cloning, credentials
from undeterred.service.submitting import submit
from undeterred.system import processes, secrets

MASK = "********"
# Each has this in it, and nothing else does.
MARK = "Zq7planted"
FIRST, SECOND, VARIABLE, ARGUMENT = (f"{MARK}-{n}x9" for n in range(4))
SETTINGS = {
    "description": f"Run with HF_TOKEN={FIRST}",
    "labels": [f"api_key={MARK}-label-77"],
    "entrypoint": f"python3 train.py --api-key {ARGUMENT} --rate 1 ${{args}}",
    "hyperparameters": {
        "hf_token": FIRST,
        "judge": {"password": {"type": "const", "val": f'{MARK} "$x" é'}},
    },
    "data": {"sources": [{"url": f"postgresql://reader:{MARK}-4x9@localhost/db"}]},
    "environment": {
        "environment_variables": {
            "cpu": [f"WANDB_API_KEY={VARIABLE}", f"PIP_INDEX_URL=https://u:{MARK}-5x9@pypi.test/"]
        }
    },
}
CHOICES = {"type": "categorical", "vals": [FIRST, SECOND]}
TELLING = """
    import json, os, sys
    import determined as det

    info = det.get_cluster_info()
    seen = [info.trial.hparams, info.user_data, os.environ["WANDB_API_KEY"], sys.argv[1:]]
    with det.core.init() as context:
        print(seen, dict(os.environ))
        print(json.dumps(seen)[::-1])
        if os.environ["DET_TRIAL_RUN_ID"] == "1":
            raise RuntimeError(f"401 for {info.trial.hparams['hf_token']}")
        context.train.report_validation_metrics(1, {"validation_error": 1})
        with context.checkpoint.store_path({"steps_completed": 1}) as (path, _):
            (path / "weights").touch()
"""


def holders(home):
    files = (path for path in home.rglob("*") if path.is_file())
    return {str(p.parent.relative_to(home)) for p in files if MARK.encode() in p.read_bytes()}


def seen_by(trial_id):
    return json.loads([line for line in printed(trial_id) if line.startswith("]]")][-1][::-1])


def submitted(project, **settings):
    store = Store()
    project.write("train.py", "")
    submit(store.home, Draft.read(project.config(**(SETTINGS | settings))), project.folder)
    return store


def as_run(store, experiment_id):
    experiment = store.catalog.experiment(experiment_id)
    return credentials.for_trials(store, experiment).revealed(experiment.written_config)


def forget(store):
    secrets.path(store.home, store.catalog.experiment(1).uuid).unlink()


@contextlib.contextmanager
def as_member(name):
    token = processes.caller.set(name)
    yield
    processes.caller.reset(token)


def test_secrets_reach_a_restart_a_fork_and_a_reproduction_and_go_with_them(project):
    project.write("train.py", TELLING)
    result = project.run(
        *("--config", f"data.api_key={MARK}-6x9", "--config", "data.passwords=[sesame]"),
        **SETTINGS | {"hyperparameters": SETTINGS["hyperparameters"] | {"hf_token": CHOICES}},
        searcher={"name": "grid", "max_length": 1},
        max_restarts=1,
    )
    store = Store()
    assert MARK not in result.stdout + result.stderr
    ids = {trial.hparams["hf_token"]: trial.id for trial in store.catalog.trials(1)}
    first, second = ids[MASK], ids[f"{MASK} (2)"]
    assert seen_by(first)[0]["hf_token"] == FIRST
    hparams, data, variable, arguments = seen_by(second)
    assert hparams == {"hf_token": SECOND, "judge": {"password": f'{MARK} "$x" é'}}
    assert data == SETTINGS["data"] | {"api_key": f"{MARK}-6x9", "passwords": ["sesame"]}
    assert not any("sesame" in line for line in printed(first))
    assert (variable, arguments[:2]) == (VARIABLE, ["--api-key", ARGUMENT])
    assert SECOND in " ".join(arguments)

    client.get_trial(second).fork(overrides=["searcher.max_length=2"])
    client.get_experiment(2).wait(0.1)
    client.get_trial(second).reproduce()
    assert seen_by(3) == seen_by(4) == seen_by(second)
    assert holders(store.home.root) == {"secrets"}
    assert {p.stat().st_mode & 0o777 for p in secrets.folder(store.home).iterdir()} == {0o600}
    for experiment_id in (3, 2, 1):
        store.delete.experiment(experiment_id)
    assert not holders(store.home.root)


def test_a_new_token_replaces_the_old_one_without_changing_the_search(project):
    searcher = {"name": "random", "max_trials": 2}
    store = submitted(
        project, searcher=searcher, hyperparameters={"a_token": FIRST, "b_token": CHOICES}
    )
    continuing.reopen(store, 1, overrides=[f"hyperparameters.a_token={MARK}-new-11"], warn=print)
    assert as_run(store, 1)["hyperparameters"] == {"a_token": f"{MARK}-new-11", "b_token": CHOICES}
    swapped = f"hyperparameters.b_token.vals={SECOND},{FIRST}"
    with pytest.raises(UndeterredError, match="another hyperparameters"):
        continuing.reopen(store, 1, overrides=[swapped], warn=print)
    assert holders(store.home.root) == {"secrets"}


def test_a_lost_secret_is_named_and_can_be_given_again(project, monkeypatch):
    variables = {"environment_variables": [f"WANDB_API_KEY={VARIABLE}"]}
    hparams = {"hf_token": CHOICES}
    store = submitted(
        project,
        entrypoint="python3 train.py",
        hyperparameters=hparams,
        environment=variables,
        data={"api_key": SECOND},
    )
    forget(store)
    with pytest.raises(UndeterredError) as refusal:
        control.activate(store, 1)
    for named in ("data.api_key", "UNDETERRED_HYPERPARAMETERS_HF_TOKEN", "variable WANDB_API_KEY"):
        assert named in str(refusal.value)

    with monkeypatch.context() as shell:
        shell.setenv("WANDB_API_KEY", "new$one")
        shell.setenv("UNDETERRED_HYPERPARAMETERS_HF_TOKEN", FIRST)
        shell.setenv("UNDETERRED_HYPERPARAMETERS_HF_TOKEN_2", SECOND)
        continuing.reopen(store, 1, overrides=[f"data.api_key={ARGUMENT}"], warn=print)
    config = as_run(store, 1)
    assert (config["hyperparameters"], config["data"]) == (hparams, {"api_key": ARGUMENT})
    assert config["environment"]["environment_variables"] == ["WANDB_API_KEY=new$$one"]


def test_a_masked_config_is_refused_and_stars_that_are_meant_are_kept(project):
    with pytest.raises(UndeterredError, match=r"yaml:\d+: hyperparameters.hf_token has the hidden"):
        submitted(project, hyperparameters={"hf_token": MASK})
    data = {"rule": f"{MASK} results {MASK}", "pool_token": "cls", "db_password": 20240229}
    store = submitted(project, data=data)
    assert store.catalog.experiment(1).config["data"] == data | {"db_password": MASK}
    assert as_run(store, 1)["data"] == data


def test_stars_that_are_meant_may_stand_beside_a_secret(project):
    command = f"echo '{MASK}'; python3 train.py --api-key {ARGUMENT}"
    store = submitted(project, entrypoint=command)
    cloning.clone(store, 1, None, warn=print)
    assert as_run(store, 1)["entrypoint"] == as_run(store, 2)["entrypoint"] == command
    assert holders(store.home.root) == {"secrets"}


def test_an_older_experiment_carries_on_with_stars_in_its_settings(project):
    store = submitted(project)
    stars = {"entrypoint": f"echo {MASK}; run --api-key {ARGUMENT}", "data": {"rule": MASK}}
    clear = load_config(as_run(store, 1) | stars)
    config = clear.config.resolved() | {"name": "old"}
    Supervision(store, 1).reconfigure(config=config, written_config=clear.written, masked=None)
    forget(store)
    assert as_run(store, 1) == clear.written

    cloning.clone(store, 1, None, warn=print)
    continuing.reopen(store, 1, overrides=["max_restarts=3"], warn=print)
    for experiment_id in (1, 2):
        assert MARK not in repr(store.catalog.experiment(experiment_id).config)
        assert stars.items() <= as_run(store, experiment_id).items()


def test_a_process_gets_as_many_secret_texts_as_fit_in_a_variable():
    texts = {FIRST, "é" * 30_000, *(f"{n}{MARK * 100}" for n in range(50))}
    (handed,) = secrets.for_processes(secrets.Secrets(texts=frozenset(texts))).values()
    assert set(json.loads(handed)["texts"]) == texts - {"é" * 30_000}


def test_secrets_that_a_custom_searcher_hands_out_reach_only_its_trials(project):
    project.write("train.py", TELLING.replace('== "1"', '== "0"'))
    project.write(
        "mine.py",
        f"""
        from undeterred.search import Create, Searcher

        class Handing(Searcher):
            def start(self):
                return [Create(0, {{"hf_token": self.context.settings.args["api_key"]}})]

            def on_exit(self, event):
                made = "{SECOND[::-1]}"[::-1]
                return [] if event.trial else [Create(1, {{"hf_token": made}})]
        """,
    )
    searcher = {"name": "custom", "class": "mine:Handing", "args": {"api_key": ARGUMENT}}
    project.run(**SETTINGS, searcher=searcher | {"max_length": 1})
    assert [seen_by(trial)[0]["hf_token"] for trial in (1, 2)] == [ARGUMENT, SECOND]
    assert as_run(Store(), 1)["hyperparameters"]["hf_token"] == FIRST
    assert holders(Store().home.root) == {"secrets"}


def test_a_clone_keeps_a_commands_secret_when_its_other_arguments_are_edited(project):
    store = submitted(project)
    draft = cloning.draft(store, 1)
    assert MARK not in draft
    cloning.clone(store, 1, draft.replace("--rate 1", "--rate 2"), warn=print)
    assert as_run(store, 2)["entrypoint"] == SETTINGS["entrypoint"].replace("rate 1", "rate 2")
    with pytest.raises(UndeterredError, match="entrypoint has the hidden value"):
        cloning.clone(store, 1, draft.replace("--api-key", "--say"), warn=print)
    assert holders(store.home.root) == {"secrets"}


def test_another_member_may_change_numbers_but_not_where_a_secret_goes(project):
    with as_member("ada"):
        store = submitted(project)
    draft = cloning.draft(store, 1)
    with as_member("bob"):
        cloning.clone(store, 1, draft.replace("max_restarts: 0", "max_restarts: 1"), warn=print)
        for experiment_id in (1, 2):
            with pytest.raises(UndeterredError, match="does not hold for you"):
                cloning.clone(store, experiment_id, draft.replace("train.py", "x.py"), warn=print)
        with pytest.raises(ForbiddenException, match="only ada"):
            continuing.configure(store, 1, ["entrypoint=env"])
    assert as_run(store, 2)["hyperparameters"] == SETTINGS["hyperparameters"]
    assert as_run(store, 1)["entrypoint"] == SETTINGS["entrypoint"]


def test_an_older_experiment_with_secrets_in_the_catalog_is_cloned_and_continued(project):
    store = submitted(project, searcher={"name": "random", "max_trials": 2})
    clear = load_config(as_run(store, 1))
    config = clear.config.resolved() | {"name": "old"}
    Supervision(store, 1).reconfigure(config=config, written_config=clear.written, masked=None)
    store.catalog.add_trial(1, 0, search.sample(clear.config.hyperparameters, 7, 0), seed=1)
    forget(store)
    assert FIRST in credentials.for_trials(store, store.catalog.experiment(1)).texts

    cloning.clone(store, 1, None, warn=print)
    continuing.reopen(store, 1, overrides=["max_restarts=3"], warn=print)
    for experiment_id in (1, 2):
        row = store.catalog.experiment(experiment_id)
        assert MARK not in repr([row.config, row.written_config, store.catalog.trial(1).hparams])
        assert as_run(store, experiment_id)["hyperparameters"] == SETTINGS["hyperparameters"]


@pytest.mark.parametrize(
    "override",
    [
        f"environment.environment_variables=HF_TOKEN = {FIRST}",
        f"environment.environment_variables={{cpu: 'HF_TOKEN={MARK * 9}'}}",
        "hyperparameters.hf_token.type=const",
        f"hyperparameters.hf_token={{type: categorical, vals: {MARK}-1}}",
        f"entrypoint=python -m determined.launch.horovod --token {FIRST}",
        f"slurm.setup=export HF_TOKEN={FIRST}",
    ],
)
def test_a_refusal_quotes_no_secret(project, override):
    draft = Draft.read(project.config(**SETTINGS), [override])
    with pytest.raises(UndeterredError) as refusal:
        submit(Store().home, draft, project.folder)
    assert MARK not in str(refusal.value)
