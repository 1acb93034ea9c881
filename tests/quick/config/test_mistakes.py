import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from undeterred.config import ExperimentConfig, load_config
from undeterred.errors import InvalidConfigurationException


def test_all_mistakes_are_reported_at_once_in_the_order_written(refusal):
    message = refusal("""
        max_restart: 3
        hyperparameters:
          net:
            depth: {type: int, minval: 4, maxval: 1}
        searcher:
          name: grid
          metrc: loss
        checkpoint_policy: bset
    """)
    assert message.splitlines() == [
        "The config has 5 mistakes:",
        "  exp.yaml:1: max_restart is not a known key; did you mean max_restarts?",
        "  exp.yaml:4: hyperparameters.net.depth.count is required in a grid search",
        "  exp.yaml:4: hyperparameters.net.depth needs minval (4) to be less than maxval (1)",
        "  exp.yaml:7: searcher.metrc is not a known key; did you mean metric?",
        '  exp.yaml:8: checkpoint_policy must be best, all or none, not "bset"; did you mean best?',
    ]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("nme:", "nme is not a known key; did you mean name?"),
        ("slots_per_trial: 2", "slots_per_trial is not a known key; it belongs under resources"),
        ("resources: {debug: true}", "debug is not a known key; it belongs at the top level"),
        ("name: 2024", "name must be text; put it in quotes"),
        ("labels: [a, {b: c}]", "labels[1] must be text, not a mapping"),
        ("max_restarts: '3'", 'must be a whole number, not "3"; remove the quotes'),
        ("max_restarts: true", "max_restarts must be a whole number, not true"),
        ("debug: 1", "debug must be true or false, not 1"),
        ("resources: 3", "resources must be a mapping of keys to values, not 3"),
        ("resources: {priority: 100}", "resources.priority must be at most 99, not 100"),
        ("resources: {slots_per_trial: 4, max_slots: 2}", "(2) below slots_per_trial (4)"),
        ("resources: {slots_per_trial: 1.5}", "or a fraction between 0 and 1"),
        ("resources: {slots_per_trial: -0.5}", "or a fraction between 0 and 1"),
        ("resources: {slots_per_trial: true}", "or a fraction between 0 and 1"),
        ("entrypoint: [python, 3]", "a command, or a command as a list of text"),
        ("min_validation_period: 5", "must be a length such as {batches: 100}, not 5"),
        ("min_validation_period: {epoch: 1}", "epoch is not a known key; did you mean epochs?"),
        ("min_validation_period: {batches: 1, epochs: 1}", "but has batches and epochs"),
        ("min_checkpoint_period: {}", "exactly one of batches, records or epochs, but has none"),
        ("optimizations: {mixed_precision: o1}", 'not "o1"; did you mean O1?'),
        ("profiling: {begin_on_batch: 5, end_after_batch: 2}", "(2) before begin_on_batch (5)"),
        ("environment: {environment_variables: [A]}", "no space in or after the name"),
        ("log_policies: [{pattern: '('}]", "unterminated subpattern at position 0"),
        ("log_policies: [{action: exclude_node}]", "[0].pattern is required with an action"),
        ("checkpoint_storage: {type: s3}", "checkpoint_storage.bucket is required"),
        ("checkpoint_storage: {bucket: b}", "not apply when checkpoint_storage.type is not set"),
        ("checkpoint_storage: {type: azure, container: c}", "connection_string or account_url"),
        (
            "checkpoint_storage: {type: shared_fs, host_path: /a, storage_path: ../b}",
            "checkpoint_storage.storage_path must lie inside host_path (/a)",
        ),
        ("searcher: single", 'searcher must be a mapping such as {name: single}, not "single"'),
        ("searcher: {name: single}", "searcher.metric is required"),
        ("searcher: {nam: single}", "searcher.nam is not a known key; did you mean name?"),
        ("searcher: {name: gird, metric: m}", 'not "gird"; did you mean grid?'),
        ("searcher: {name: random, metric: m}", "searcher.max_trials is required"),
        ("searcher: {name: grid, metric: m, max_trials: 2}", "when searcher.name is grid"),
        ("searcher: {name: grid, metric: m, sampler: tpe}", "when searcher.name is grid"),
        ("searcher: {name: grid, metric: m, class: 'a:B'}", "when searcher.name is grid"),
        ("searcher: {name: custom, metric: m, unit: batches}", "SearchMethod are not supported)"),
        ("searcher: {name: custom, metric: m, class: a.B}", "must be written as module:Class"),
        ("searcher: {name: grid, metric: m, max_steps: 2}", "a step was 100 batches by default"),
        (
            "searcher: {name: adaptive_asha, metric: m, max_trials: 2, max_length: {epochs: 0}}",
            "searcher.max_length.epochs must be at least 1, not 0",
        ),
        (
            "searcher: {name: adaptive_asha, metric: m, max_trials: 2, max_length: 9, divisor: 1}",
            "searcher.divisor must be more than 1, not 1",
        ),
        ("searcher: {name: adaptive_asha, metric: m, max_trials: 2, max_time: 9}", "is required"),
        ("hyperparameters: {x: {type: const}}", "hyperparameters.x.val is required"),
        ("hyperparameters: {x: {type: categorical, vals: []}}", "x.vals must not be empty"),
        ("hyperparameters: {x: {type: float}}", 'x.type "float" is not supported; use double'),
        ("hyperparameters: {x: {type: adam}}", "goes in {type: const, val: ...}"),
        ("hyperparameters: {x: {type: Double, minval: 0, maxval: 1}}", "did you mean double?"),
        ("hyperparameters: {x: {type: double, minval: 1, maxval: 1}}", "less than maxval (1)"),
        ("hyperparameters: {x: {type: int, minval: 0.5, maxval: 2}}", "whole number, not 0.5"),
        ("hyperparameters: {x: {type: int, minval: 0, maxval: 2, count: 0}}", "least 1, not 0"),
        ("hyperparameters: {x: {type: log, minval: 0, maxval: 1}}", "x.base is required"),
        (
            "hyperparameters: {x: {type: log, base: 10, minval: 1, maxval: 1000}}",
            "hyperparameters.x.maxval is an exponent, and 10 to the 1000 is too large",
        ),
    ],
)
def test_one_mistake_gets_one_plain_line(refusal, content, text):
    message = refusal(content)
    assert message.startswith("exp.yaml:1: ")
    assert message.endswith(text)


@pytest.mark.parametrize(
    ("name", "successor"),
    [
        ("sync_halving", "async_halving"),
        ("adaptive", "adaptive_asha"),
        ("adaptive_simple", "adaptive_asha"),
        ("pbt", "adaptive_asha"),
    ],
)
def test_a_refused_searcher_names_its_successor(refusal, name, successor):
    assert refusal(f"searcher: {{name: {name}, metric: m, budget: 3}}").startswith(
        f'exp.yaml:1: searcher.name "{name}" is not supported; use {successor}'
    )


def test_a_searcher_is_required(refusal):
    assert refusal(b"name: a") == "exp.yaml: searcher is required"


def keys_in(value, path=()):
    for key, child in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from keys_in(child, (*path, key))


WORDS = st.sampled_from(["type", "name", "val", "grid", "int", "log", "batches", "no", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(deadline=None, derandomize=True, database=None, max_examples=150)
@given(data=st.data(), value=VALUES)
def test_any_value_at_any_key_is_refused_or_survives_resolving(sample, data, value):
    written = load_config(sample).config.resolved()
    *sections, key = data.draw(st.sampled_from(list(keys_in(written))))
    section = written
    for step in sections:
        section = section[step]
    section[key] = value
    with contextlib.suppress(InvalidConfigurationException):
        config = load_config(written).config
        assert ExperimentConfig.model_validate(config.resolved()) == config
