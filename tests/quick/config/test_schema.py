import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from undeterred.config import ExperimentConfig, json_schema, load_config

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(scope="module")
def validator():
    schema = json_schema()
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_published_schema_is_current():
    published = json.loads((DOCS / "config.schema.json").read_text(encoding="utf-8"))
    assert published == json_schema(), "run `python docs/generate.py`"


def test_the_reference_page_names_every_key():
    page = (DOCS / "reference/config-keys.md").read_text(encoding="utf-8")
    schema = json_schema()
    sections = [schema, *(s for name, s in schema["$defs"].items() if name != "RegistryAuth")]
    keys = {key for section in sections for key in section.get("properties", ())}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.]", page)} == set()


def test_top_level_keys_are_described():
    schema = json_schema()
    for key in ExperimentConfig.model_fields:
        written = schema["properties"][key]
        if "description" not in written:
            written = schema["$defs"][written["anyOf"][0]["$ref"].rpartition("/")[2]]
        assert written["description"], key


def test_valid_configs_pass_as_written_and_as_resolved(validator, sample):
    loaded = load_config(sample)
    validator.validate(loaded.written)
    validator.validate(loaded.config.resolved())


@pytest.mark.parametrize(
    "content",
    [
        "max_restart: 1",
        "max_restarts: -1",
        "debug: maybe",
        "checkpoint_policy: bset",
        "resources: {priority: 100}",
        "resources: {slots_per_trial: 1.5}",
        "searcher: {name: custom, metric: m}",
        "searcher: {name: custom, metric: m, class: a.B}",
        "min_validation_period: 5",
        "min_validation_period: {batches: 1, epochs: 1}",
        "checkpoint_storage: {type: s3}",
        "checkpoint_storage: {bucket: b}",
        "environment: {environment_variables: [A]}",
        "log_policies: [{pattern: a, action: {type: stop}}]",
        "searcher: null",
        "searcher: {metric: m}",
        "searcher: {name: pbt, metric: m}",
        "searcher: {name: random, metric: m}",
        "searcher: {name: adaptive_asha, metric: m, max_trials: 2}",
        "hyperparameters: {a: {b: {type: float}}}",
        "hyperparameters: {a: {type: log, minval: 0, maxval: 1}}",
        "hyperparameters: {a: {type: categorical, vals: []}}",
        "searcher: {name: grid, metric: m}\n"
        "hyperparameters: {a: {b: {type: int, minval: 0, maxval: 1}}}",
    ],
)
def test_the_schema_rejects_what_the_loader_rejects(validator, refusal, content):
    written = {"searcher": {"name": "single", "metric": "m"}, **YAML(typ="safe").load(content)}
    assert refusal(content)
    assert not validator.is_valid(written)
