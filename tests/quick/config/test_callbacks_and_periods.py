import json

import pytest
from jsonschema import Draft202012Validator

from undeterred.config import json_schema, load_config, masked
from undeterred.config.secrets import as_stored, secrets_of

URL = "https://hooks.example.invalid/services/T0/B0/abcdefgh"


def test_entries_and_ranges_are_spelt_out_and_read_back_alike(load):
    loaded = load("""
        callbacks: [Norms, {class: "a.b:C", args: {n: 1}, name: c}]
        min_validation_period: {batches: [5, {start: 10, step: 10}, {start: 1e2, step: 500}]}
    """)
    resolved = loaded.config.resolved()
    assert resolved["callbacks"] == [
        {"class": "Norms", "args": {}, "name": None},
        {"class": "a.b:C", "args": {"n": 1}, "name": "c"},
    ]
    assert resolved["min_validation_period"]["batches"] == [
        5,
        {"start": 10, "end": 100, "step": 10, "include_last": False},
        {"start": 100, "end": None, "step": 500, "include_last": False},
    ]
    assert load_config(resolved).config == loaded.config
    for form in (loaded.written, resolved):
        Draft202012Validator(json_schema()).validate(form)


@pytest.mark.parametrize(
    ("period", "message"),
    [
        ("{batches: []}", ".batches must not be empty"),
        ("{batches: [0]}", ".batches[0] must be at least 1, not 0"),
        ("{batches: [true]}", ".batches[0] must be a whole number"),
        ("{batches: [5, 5]}", ".batches[1] starts at 5, before the item ahead of it has ended"),
        ("{batches: [{start: 1, end: 9, step: 2}, 8]}", ".batches[1] starts at 8"),
        ("{batches: [{start: 9, end: 9, step: 2}]}", "must end after its start of 9"),
        ("{batches: [{start: 1, step: 0}]}", ".batches[0].step must be at least 1"),
        ("{batches: [{start: 1, stepp: 1}]}", "did you mean step?"),
        ("{batches: [{start: 1, step: 2, include_last: true}]}", "needs an end"),
        ("{records: [5]}", ".records cannot go with a list"),
        ("{epoch: [5]}", "did you mean epochs?"),
        ("{batches: [5], epochs: [1]}", "exactly one of batches or epochs"),
    ],
)
def test_a_malformed_schedule_is_explained(refusal, period, message):
    assert message in refusal(f"min_checkpoint_period: {period}")


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ("Norms", "callbacks must be a list"),
        ("[a.B]", "callbacks[0] must be a stock callback's name, or be written as module:Class"),
        ("[{Norms: {every: 1}}]", "callbacks[0] must be written as {class: Norms, args: ...}"),
        ("[{args: {}}]", "callbacks[0].class is required"),
        ("[{class: A, name: n}, {class: B, name: n}]", 'callbacks[1].name is "n", as is an'),
    ],
)
def test_a_malformed_entry_is_explained(refusal, callbacks, message):
    assert message in refusal(f"callbacks: {callbacks}")


def test_secret_arguments_are_stored_but_never_shown(load, refusal):
    args = {"url": URL, "more": [{"api_key": "k" * 9}], "token": "$TOKEN", "metric": "loss"}
    loaded = load(f"callbacks: [Norms, {{class: Webhook, args: {json.dumps(args)}}}]")
    for config in (loaded.written, loaded.config.resolved()):
        hidden = {"url": "********", "more": [{"api_key": "********"}]}
        assert masked(config)["callbacks"][1]["args"] == args | hidden
        assert as_stored(config)["callbacks"][1]["args"] == args
    assert set(secrets_of(loaded.config.resolved())) == {URL, "k" * 9}
    assert URL not in repr(loaded)
    assert URL not in refusal("", f"callbacks=[{{class: Webhook, arg: {{url: '{URL}'}}}}]")
