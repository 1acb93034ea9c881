"""Any text is a filter that means what it says, or is refused with its place."""

import re

import pytest
from fuzzing import examples, spliced
from hypothesis import given
from hypothesis import strategies as st
from quick.client.test_finding import three  # noqa: F401

from undeterred.catalog.queries import filters
from undeterred.catalog.queries.filters import And, Attribute, Comparison, Hparam, Metric, Not, Or
from undeterred.errors import InvalidFilter, UndeterredError

TEXT = st.text(st.sampled_from("a1.-\\\"' (é\n%") | st.characters(codec="utf-8", min_codepoint=1))
NAMES = TEXT.filter(bool) | st.sampled_from(["hparams", "not", "min", "inf", "1e3", "lr", "loss"])
FIELDS = st.one_of(
    st.builds(Attribute, st.sampled_from(filters.ATTRIBUTES)),
    st.builds(Hparam, NAMES),
    st.builds(Metric, NAMES, NAMES, st.sampled_from(["last", "min", "max"])),
)
TIMES = ["0001-01-01", "9999-12-31T23:59:59.999999", "2025-03-01T00:00Z", "0001-01-01T00:00+23:59"]
VALUES = st.floats(allow_nan=False) | TEXT | st.sampled_from(["completed", *TIMES])
ONE_VALUE = st.sampled_from(["<", "<=", ">", ">=", "contains"])
SEVERAL = st.lists(VALUES, min_size=1, max_size=3).map(tuple)
COMPARISONS = st.one_of(
    st.builds(Comparison, FIELDS, ONE_VALUE, st.tuples(VALUES), st.just(0)),
    st.builds(Comparison, FIELDS, st.sampled_from(["in", "not in"]), SEVERAL, st.just(0)),
    st.builds(Comparison, FIELDS, st.just("is not null"), st.just(()), st.just(0)),
)
TREES = st.recursive(
    COMPARISONS,
    lambda inner: (
        inner.map(Not) | st.tuples(inner, inner).map(And) | st.tuples(inner, inner).map(Or)
    ),
    max_leaves=4,
)
NOISE = st.sampled_from(["", *"()'\"\\.,-\0\udc80;%İ٣=!", " not ", " or ", "9" * 400, "--"])


def written(tree):
    match tree:
        case Not():
            return f"not {written(tree.operand)}"
        case And() | Or():
            return "({})".format(f" {type(tree).__name__} ".join(map(written, tree.operands)))
    values = ", ".join(
        "'{}'".format(re.sub(r"['\\]", r"\\\g<0>", value)) if isinstance(value, str) else str(value)
        for value in tree.values
    )
    is_a_list = tree.operator in ("in", "not in")
    return f"{tree.field} {tree.operator} {f'({values})' if is_a_list else values}"


def without_positions(tree):
    return re.sub(r"position=\d+", "", repr(tree))


@examples(60)
@given(TREES)
def test_a_tree_that_is_written_out_is_read_back(tree):
    assert without_positions(filters.parse_filter(written(tree))) == without_positions(tree)


@examples(60)
@given(data=st.data(), tree=TREES, is_garbled=st.booleans())
def test_a_filter_and_its_negation_share_out_the_trials(store, three, data, tree, is_garbled):  # noqa: F811
    text = spliced(data.draw, written(tree), NOISE) if is_garbled else written(tree)
    try:
        matched = store.finder.page(text).trials
    except InvalidFilter as error:
        assert 1 <= int(re.search(r"character (\d+)", str(error))[1]) <= len(text) + 1
        assert len(str(error).splitlines()) == 1
    else:
        others = store.finder.page(f"not ({text})").trials if text.strip() else []
        assert sorted(row.id for row in (*matched, *others)) == [1, 2, 3]


@examples(40)
@given(data=st.data(), fields=st.lists(FIELDS, min_size=1, max_size=3))
def test_a_garbled_order_keeps_every_trial_or_is_refused(store, three, data, fields):  # noqa: F811
    text = spliced(data.draw, ", ".join(map(str, fields)), NOISE)
    try:
        page = store.finder.page(sort_by=[text], columns=[text.lstrip("-")])
    except UndeterredError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert sorted(row.id for row in page.trials) == [1, 2, 3]


@pytest.mark.parametrize("unit", ["'", '"\\', "a.'", "a.b'c'", "1", "1e", "-", "not ", "'\\'."])
def test_the_longest_filters_do_not_send_the_tokenizer_backtracking(unit):
    with pytest.raises(InvalidFilter):
        filters.parse_filter((unit * filters.MAX_LENGTH)[: filters.MAX_LENGTH])
