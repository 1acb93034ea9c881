import pytest

from undeterred.config import load_config


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("", None),
        ("a=b", "a=b"),
        ("1,2.5,x", [1, 2.5, "x"]),
        ("1,", [1]),
        ("'a,b'", "a,b"),
        ("[1, [2, 3]]", [1, [2, 3]]),
        ("{a: 1, b: 2}", {"a": 1, "b": 2}),
    ],
)
def test_a_value_is_yaml_and_commas_make_a_list(load, text, value):
    assert load("data:", f"data.x={text}").written["data"] == {"x": value}


def test_a_lone_item_fills_a_list_key(load):
    config = load("", "labels=quick", "environment.environment_variables=A=1").config
    assert config.labels == ["quick"]
    assert config.environment.variables("cpu") == {"A": "1"}


def test_the_last_override_wins_and_null_restores_the_default(load):
    loaded = load("max_restarts: 1", "scheduling_unit=5", "scheduling_unit=7", "max_restarts=null")
    assert (loaded.config.scheduling_unit, loaded.config.max_restarts) == (7, 5)


def test_an_override_changes_one_use_of_an_anchor(load):
    loaded = load("data: {a: &a {x: 1}, b: *a}", "data.b.x=2")
    assert loaded.config.data == {"a": {"x": 1}, "b": {"x": 2}}


def test_the_callers_mapping_is_left_alone():
    source = {"searcher": {"name": "single", "metric": "loss"}}
    assert load_config(source, ["searcher.metric=f1"]).config.searcher.metric == "f1"
    assert source["searcher"]["metric"] == "loss"


@pytest.mark.parametrize(
    ("override", "text"),
    [
        ("debug", "write key=value, such as searcher.max_trials=8"),
        ("a..b=1", "write key=value, such as searcher.max_trials=8"),
        ("resourcs.weight=1", "resourcs is not a known key; did you mean resources?"),
        ("max_restarts=-1", "max_restarts must be at least 0, not -1"),
        ("name.first=b", 'name is "a", so it has no key first; replace it as a whole'),
        ("labels=[a", "labels is not valid YAML: expected ',' or ']', but got the end"),
    ],
)
def test_a_mistake_names_the_argument(refusal, override, text):
    assert refusal("name: a", override) == f"--config {override}: {text}"


def test_a_conflict_with_the_file_names_both(refusal):
    content = "hyperparameters:\n  n: {type: int, minval: 1, maxval: 4}"
    assert refusal(content, "hyperparameters.n.minval=9") == (
        "exp.yaml:2 with --config hyperparameters.n.minval=9: "
        "hyperparameters.n needs minval (9) to be less than maxval (4)"
    )


def test_a_misspelt_hyperparameter_gets_a_warning(load):
    loaded = load(
        "hyperparameters: {dropout: 0}", "hyperparameters.dropot=1", "hyperparameters.n=2"
    )
    assert loaded.warnings == (
        "--config hyperparameters.dropot=1: hyperparameters.dropot adds a hyperparameter; "
        "did you mean to change dropout?",
    )


def test_a_secret_is_not_repeated_in_a_message(refusal):
    assert refusal(
        "checkpoint_storage: {type: s3, bucket: b}", "checkpoint_storage.secret_key=12345"
    ) == (
        "--config checkpoint_storage.secret_key=********: "
        "checkpoint_storage.secret_key must be text; put it in quotes"
    )
