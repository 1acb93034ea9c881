import datetime
import enum
import time
from pathlib import Path

import numpy as np
import pytest

from undeterred.config import Const, load_config
from undeterred.errors import InvalidConfigurationException

SEARCHER = {"name": "single", "metric": "loss"}


def test_learning_rate_with_a_bare_exponent_is_a_float(load):
    loaded = load("hyperparameters: {lr: 5e-4}", "hyperparameters.decay=1e-2")
    assert loaded.config.hyperparameters == {"lr": Const(val=0.0005), "decay": Const(val=0.01)}
    assert type(loaded.written["hyperparameters"]["lr"]) is float


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1E3", 1000.0),
        (".5e1", 5.0),
        ("1.", 1.0),
        ("-3", -3),
        ("60_000", 60000),
        ("0x10", 16),
        ("True", True),
        ("~", None),
        ("'5e-4'", "5e-4"),
        ("!!str 3", "3"),
        ("!!float 3", 3.0),
        ("1:30", "1:30"),
        ("_", "_"),
        ("=", "="),
        ("2024-01-31", "2024-01-31"),
        ("2024-01-31T10:00:00Z", "2024-01-31T10:00:00Z"),
        ("|\n    two\n    lines", "two\nlines\n"),
        (r'"\ud83d\ude00"', "\N{GRINNING FACE}"),
        ("{0: 1, true: 2}", {"0": 1, "true": 2}),
    ],
)
def test_values_are_plain_and_follow_yaml_1_2(load, text, value):
    read = load(f"data:\n  x: {text}").config.data["x"]
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    "resave",
    [
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: b"---\n" + content + b"---\n",
    ],
    ids=["bom", "crlf", "document-markers"],
)
def test_the_way_a_file_was_saved_changes_nothing(load, sample, resave):
    clean, resaved = load(sample.read_bytes()), load(resave(sample.read_bytes()))
    assert resaved == clean


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(load):
    loaded = load("""
        data:
          a: &a {x: 1, y: 1}
          b: &b {y: 2, z: 2}
          c: {x: 3, <<: [*a, *b]}
    """)
    assert loaded.config.data["c"] == {"x": 3, "y": 1, "z": 2}


def test_yaml_1_1_booleans_fill_boolean_keys_without_a_warning(load):
    loaded = load("debug: On\nname: no\nsearcher: {name: single, metric: m, smaller_is_better: no}")
    assert loaded.config.debug is True
    assert loaded.config.searcher.smaller_is_better is False
    assert (loaded.config.name, loaded.warnings) == ("no", ())


def test_ambiguous_constants_are_named_in_warnings(load):
    loaded = load("hyperparameters:\n  augment: off\n  country: 'no'\ndata:\n  shards: [010]")
    assert loaded.config.hyperparameters["augment"] == Const(val="off")
    assert loaded.warnings == (
        'exp.yaml:2: hyperparameters.augment is read as the text "off"; '
        "write false for a boolean, or put it in quotes",
        "exp.yaml:5: data.shards[0] is read as 10; drop the leading zero, or put it in quotes",
    )


@pytest.mark.parametrize(
    ("content", "start", "cause"),
    [
        (b"", "exp.yaml:", "is empty"),
        (b"# only a comment\n", "exp.yaml:", "is empty"),
        (b"- a\n", "exp.yaml:", "must be a mapping of keys to values, not a list"),
        (b"debug: true\nname: caf\xe9\n", "exp.yaml:2:", "is not UTF-8 text"),
        ("name: a".encode("utf-16"), "exp.yaml:1:", "is not UTF-8 text"),
        ("name: a\nname: b", "exp.yaml:2:", "name is already set at exp.yaml:1"),
        ("data:\n\tx: 1", "exp.yaml:2:", "this line has a tab"),
        ("data:\n  a:\n  \xa0\xa0x: 1", "exp.yaml:3:", "indented with no-break spaces"),
        ("name:\xa0a", "exp.yaml:2:", "line 1 has a no-break space"),
        ("data:\n    a: 1\n  b: 2", "exp.yaml:3:", "check its indentation"),
        ("name: run: 2", "exp.yaml:1:", "a colon is out of place"),
        ("labels: [a\ndebug: true", "exp.yaml:2:", "in what starts on line 1"),
        ("```yaml\nname: a\n```", "exp.yaml:1:", "a Markdown code fence"),
        ("name: {{ name }}", "exp.yaml:1:", "left unfilled"),
        ("debug: true\nname: \x1b", "exp.yaml:2:", "control character U+001B"),
        ('name: "\\U99999999"', "exp.yaml:1:", "an escape that is not a character"),
        ("data: {x: !!python/tuple [1]}", "exp.yaml:1:", "data.x has the YAML tag !!python/tuple"),
        ("data: &self {x: *self}", "exp.yaml:1:", "data.x uses *self with no &self above"),
        ("data: {<<: 3}", "exp.yaml:1:", "something that is not a mapping"),
        ("hyperparameters: {x: .inf}", "exp.yaml:1:", "hyperparameters.x reads as inf"),
        ("name: a\n---\nname: b", "exp.yaml:3:", "a second YAML document"),
    ],
)
def test_an_unreadable_file_gets_its_place_and_cause(refusal, content, start, cause):
    message = refusal(content)
    assert message.startswith(f"{start} ")
    assert cause in message


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidConfigurationException, match=r"absent\.yaml: .* No such file"):
        load_config(tmp_path / "absent.yaml")


def alias_tower(bottom):
    floors = "".join(f"  a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25))
    return f"data:\n  a0: &a0 {bottom}\n{floors}"


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (b"#" * (1024 * 1024 + 1), "larger than 1,048,576 bytes"),
        ("data: " + "[" * 100_000, "nested more than 32 levels"),
        (alias_tower("1"), "more than 20,000 values"),
        (alias_tower("x" * 10_000), "more than 1,048,576 characters"),
    ],
    ids=["size", "depth", "values", "characters"],
)
def test_limits_refuse_quickly(refusal, content, limit):
    start = time.process_time()
    assert limit in refusal(content)
    assert time.process_time() - start < 3


def test_a_mapping_becomes_plain_values():
    class Mode(str, enum.Enum):
        FAST = "fast"

    data = {
        "rate": np.float32(0.5),
        "sizes": (np.int64(1), 2),
        "root": Path("/data"),
        "day": datetime.date(2024, 1, 31),
        "mode": Mode.FAST,
        3: None,
    }
    assert repr(load_config({"searcher": SEARCHER, "data": data}).written["data"]) == repr(
        {
            "rate": 0.5,
            "sizes": [1, 2],
            "root": "/data",
            "day": "2024-01-31",
            "mode": "fast",
            "3": None,
        }
    )


def test_a_mapping_may_not_hold_objects_or_itself():
    with pytest.raises(InvalidConfigurationException, match=r"^config: data\.x must .* not a set$"):
        load_config({"searcher": SEARCHER, "data": {"x": {1}}})
    loop = {}
    loop["data"] = loop
    with pytest.raises(InvalidConfigurationException, match="nested more than 32"):
        load_config(loop)


def test_locate_gives_a_key_or_the_section_around_it(load):
    loaded = load("name: a\nresources:\n  weight: 2", "max_restarts=0")
    assert loaded.locate("resources.weight") == "exp.yaml:3"
    assert loaded.locate("resources.max_slots") == "exp.yaml:2"
    assert loaded.locate("entrypoint") == "exp.yaml"
    assert loaded.locate("max_restarts") == "--config max_restarts=0"
