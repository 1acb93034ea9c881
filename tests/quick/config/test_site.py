from pathlib import Path

import pytest

from undeterred.config import load_config, load_site
from undeterred.config import site as _site
from undeterred.errors import InvalidConfigurationException

SITE = """\
defaults:
  max_restarts: 1
  min_validation_period: {batches: 5}
  checkpoint_storage: {type: shared_fs, host_path: /srv, save_trial_best: 3}
  bind_mounts:
    - {host_path: /srv/a, container_path: /a}
    - {host_path: /srv/b, container_path: /b}
  environment: {python: /envs/base, environment_variables: [A=site, B=site]}
images:
  lab/torch:2: /envs/torch
templates:
  quick:
    max_restarts: 2
    scheduling_unit: 7
    checkpoint_storage: {storage_path: quick}
  search:
    searcher: {name: random, max_trials: 4, smaller_is_better: false}
    hyperparameters: {lr: {type: double, minval: 0, maxval: 1}, depth: 3}
slots_per_user: 4
"""


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNDETERRED_SITE", "site.yaml")
    Path("site.yaml").write_text(SITE)
    return Path("site.yaml")


def merge(*overrides, template=None, **config):
    """Every case also shows that a stored config reloads as it was."""
    searcher = {"name": "single", "metric": "loss"}
    loaded = load_config({"searcher": searcher, **config}, overrides, template)
    again = load_config(loaded.written)
    assert (again.written, again.warnings) == (loaded.written, loaded.warnings)
    return loaded


def test_each_layer_wins_over_the_one_beneath():
    assert merge().config.max_restarts == merge(max_restarts=None).config.max_restarts == 1
    assert merge(template="quick").config.max_restarts == 2
    loaded = merge("scheduling_unit=9", template="quick", max_restarts=3)
    assert (loaded.config.max_restarts, loaded.config.scheduling_unit) == (3, 9)
    storage = loaded.config.checkpoint_storage
    assert (storage.host_path, storage.storage_path) == ("/srv", "quick")
    assert loaded.locate("checkpoint_storage.host_path") == "site.yaml:4"
    assert load_site().slots_per_user == 4


def test_mounts_add_up():
    mounts = merge(bind_mounts=[{"host_path": "/mine", "container_path": "/b/"}]).config.bind_mounts
    assert [mount.host_path for mount in mounts] == ["/srv/a", "/mine"]


@pytest.mark.parametrize(
    ("own", "on_cpu"), [(["B=own"], "own"), ({"gpu": ["B=own"]}, "site")], ids=["list", "devices"]
)
def test_variables_add_up(own, on_cpu):
    environment = merge(environment={"environment_variables": own}).config.environment
    assert environment.variables("cuda") == {"A": "site", "B": "own"}
    assert environment.variables("cpu") == {"A": "site", "B": on_cpu}


def test_what_cannot_mix_is_replaced():
    storage = {"type": "directory", "container_path": "/mine"}
    hyperparameters = {"lr": {"type": "const", "val": 1}, "depth": None}
    written = merge(
        template="search",
        checkpoint_storage=storage,
        min_validation_period={"epochs": 1},
        hyperparameters=hyperparameters,
    ).written
    assert written["checkpoint_storage"] == {**storage, "save_trial_best": 3}
    assert written["min_validation_period"] == {"epochs": 1}
    assert written["hyperparameters"] == hyperparameters
    assert written["searcher"] == {"name": "single", "metric": "loss", "smaller_is_better": False}


@pytest.mark.parametrize(
    ("environment", "python", "is_warned"),
    [
        ({"image": "lab/torch:2"}, "/envs/torch", False),
        ({"image": {"cpu": "other", "gpu": "lab/torch:2"}}, "/envs/torch", False),
        ({"image": "lab/torch:2", "python": "/mine"}, "/mine", True),
        ({"image": "other"}, "/envs/base", True),
    ],
)
def test_an_image_stands_for_an_environment(environment, python, is_warned):
    loaded = merge(environment=environment)
    assert loaded.config.environment.python == python
    assert ("environment.image" in "".join(loaded.warnings)) is is_warned


def test_only_the_propagation_of_a_mount_is_ignored():
    mount = {"host_path": "/x", "container_path": "/x", "propagation": "shared"}
    (warning,) = merge(bind_mounts=[mount]).warnings
    assert warning.endswith(": bind_mounts[2].propagation")


def test_an_unknown_template_lists_the_known_ones():
    with pytest.raises(InvalidConfigurationException, match='quick or search, not "other"'):
        merge(template="other")


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        ("imges: {}", "site.yaml:1: imges is not a known key; did you mean images?"),
        ("slots_per_user: 0", "site.yaml:1: slots_per_user must be at least 1"),
        ("defaults:\n  max_restarts: x", "site.yaml:2: defaults.max_restarts must be a whole"),
        ("templates:\n  a:\n    debg: true", "site.yaml:3: templates.a.debg is not a known key"),
        ("defaults:\n  bind_mounts: [{host_path: /a}]", "site.yaml:2: defaults.bind_mounts[0].con"),
        ("- a", "site.yaml: the site file must be a mapping"),
    ],
)
def test_mistakes_name_the_file_line_and_key(site, text, mistake):
    site.write_text(text)
    with pytest.raises(InvalidConfigurationException) as caught:
        merge()
    assert str(caught.value).startswith(mistake)


def test_only_a_named_file_has_to_exist(site, monkeypatch):
    monkeypatch.setenv("UNDETERRED_SITE", "absent.yaml")
    monkeypatch.setattr(_site, "DEFAULT_FILE", site)
    with pytest.raises(InvalidConfigurationException, match="the site file cannot be read"):
        load_site()
    monkeypatch.delenv("UNDETERRED_SITE")
    assert load_site().slots_per_user == 4
    site.unlink()
    assert load_site().slots_per_user is None
