"""A clone has its original's code and secrets, and the config that its user wrote."""

import pytest

from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.errors import UndeterredError
from undeterred.orchestration.submitting import cloning
from undeterred.service.submitting import submit
from undeterred.system import secrets

HOOKS = ["https://hooks.example/first-secret", "https://hooks.example/second-secret"]
VARIABLES = ["API_TOKEN=third-secret", "MODE=fast"]


@pytest.fixture
def store(project):
    project.write("model.py", "size = 1")
    project.write("data/train.txt", "1")
    config = project.config(
        hyperparameters={
            "rate": 1e-5,
            "words": ["1e-3", "yes", "null", "a: b", "*x", "two\nlines"],
        },
        environment={"environment_variables": VARIABLES},
        callbacks=[{"class": "model:Notify", "args": {"urls": HOOKS}}],
        links=["data"],
        project="tuning",
        reproducibility={"experiment_seed": None},
    )
    opened = Store()
    submit(opened.home, Draft.read(config), project.folder, slots=1)
    return opened


def cloned(store, text=None, warn=print):
    return store.catalog.experiment(cloning.clone(store, 1, text, warn=warn))


def test_an_unedited_clone_is_its_original_again(store, project):
    project.write("model.py", "size = 2")
    assert "secret" not in cloning.draft(store, 1)
    original, clone = store.catalog.experiment(1), cloned(store)
    for name in ("config", "snapshot", "origin", "slots", "project_id", "name", "storage"):
        assert getattr(clone, name) == getattr(original, name), name
    assert clone.id == 2


def test_edits_count_and_secrets_follow_their_placeholders(store):
    lines = cloning.draft(store, 1).replace("MODE=fast", "MODE=slow").splitlines()
    lines.remove(next(line for line in lines if line.strip() == "- '********'"))
    warnings = []
    clone = cloned(
        store, "\n".join([*lines, "retention_policy: {log_retention_days: 3}"]), warnings.append
    )
    config = secrets.load(store.home, clone.uuid).revealed(clone.config)
    assert config["callbacks"][0]["args"]["urls"] == HOOKS[1:]
    assert "API_TOKEN=third-secret" in str(config["environment"])
    assert "MODE=slow" in str(config["environment"])
    assert any(warning.startswith(f"config:{len(lines) + 1}: ") for warning in warnings)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_restarts: 0", "max_restarts: many", "max_restarts must be"),
        ("max_restarts: 0", "\tmax_restarts: 0", "tab"),
        ("max_restarts: 0", "data: {note: API_TOKEN=********}", "moved or changed"),
        ("  environment_variables:", "  environment_variables:\n    - KEY=********", "moved or"),
        ("links:", "links:\n  - missing", "does not exist"),
    ],
)
def test_a_mistake_names_its_line_and_adds_nothing(store, old, new, cause):
    draft = cloning.draft(store, 1)
    line = draft.splitlines().index(old) + 1
    with pytest.raises(UndeterredError, match=f"^config:{line}: .*{cause}"):
        cloned(store, draft.replace(old, new))
    assert len(store.catalog.experiments()) == 1


@pytest.mark.parametrize("text", [" ", "# Nothing", "[1]", "word"])
def test_text_that_is_no_config_is_refused(store, text):
    with pytest.raises(UndeterredError, match="config:1: "):
        cloned(store, text)
