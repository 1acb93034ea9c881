"""The filter language: text in, a tree out. docs/guide/finding.md gives the grammar."""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from undeterred.errors import InvalidFilter

MAX_LENGTH = 10_000
# These two keep the SQL within what every database will parse.
MAX_DEPTH = 12
MAX_COMPARISONS = 100

ATTRIBUTES = (
    *("id", "experiment_id", "name", "project", "workspace", "state", "labels", "task_type"),
    *("user", "created", "ended", "steps_completed", "best_validation"),
)
_ALIASES = {"tags": "labels"}
_CONSTANTS = {"true": 1.0, "false": 0.0}

_BARE = r"""[^\s"'(),=!<>&|]"""
_BARE_GROUP = r"""(?![-+\d])[^\s"'(),=!<>&|.]+"""
_QUOTED = r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """
_TOKEN = re.compile(
    rf"""
      (?P<number> [-+]? (?: (?:[0-9]+ (?:\.[0-9]*)? | \.[0-9]+) (?:[eE][-+]?[0-9]+)? | inf )
                  (?!{_BARE}) )
    | (?P<path>   (?P<head> {_BARE_GROUP} | {_QUOTED} ) \. (?P<tail> (?:{_BARE} | {_QUOTED})+ ) )
    | (?P<string> {_QUOTED} )
    | (?P<symbol> [=!<>]= | [-=<>(),] )
    | (?P<word>   {_BARE}+ )
    | (?P<stray>  \S )
    """,
    re.VERBOSE | re.DOTALL,
)
_QUOTED_PART = re.compile(_QUOTED, re.VERBOSE | re.DOTALL)
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class Attribute:
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Hparam:
    name: str

    def __str__(self) -> str:
        return f"hparams.{_spelled(self.name, f'{_BARE}+')}"


@dataclass(frozen=True)
class Metric:
    """One number from a series. `statistic` is `last`, `min` or `max`."""

    group: str
    name: str
    statistic: str = "last"

    def __str__(self) -> str:
        group = _spelled(self.group, f"(?!hparams$){_BARE_GROUP}")
        path = f"{group}.{_spelled(self.name, f'{_BARE}+')}"
        return path if self.statistic == "last" else f"{self.statistic}({path})"


Field = Attribute | Hparam | Metric


@dataclass(frozen=True)
class Comparison:
    """`!=` and `not in` become the operator `not in`, and `==` becomes `in`.

    The others are `<`, `<=`, `>`, `>=`, `contains` and, with no values, `is not null`.
    """

    field: Field
    operator: str
    values: tuple[float | str, ...]
    position: int


@dataclass(frozen=True)
class Not:
    operand: "Filter"


@dataclass(frozen=True)
class And:
    operands: tuple["Filter", ...]


@dataclass(frozen=True)
class Or:
    operands: tuple["Filter", ...]


Filter = Comparison | Not | And | Or


class SortKey(NamedTuple):
    field: Field
    descending: bool


def parse_filter(text: str) -> Filter:
    """Parse a filter. A blank one matches every trial."""
    parser = _Parser(text, "filter")
    if parser.at_end():
        return And(())
    tree = parser.disjunction(depth=0)
    parser.expect_end("'and', 'or'")
    return tree


def parse_sort(text: str) -> list[SortKey]:
    """Parse fields with commas between them. A leading `-` reverses one."""
    parser = _Parser(text, "sort order")
    return [SortKey(descending=parser.accept("-"), field=parser.field()) for _ in parser.items()]


def parse_columns(text: str) -> list[Field]:
    parser = _Parser(text, "columns")
    return [parser.field() for _ in parser.items()]


def fields_in(tree: Filter) -> list[Field]:
    match tree:
        case Comparison():
            return [tree.field]
        case Not():
            return fields_in(tree.operand)
        case And() | Or():
            return [field for operand in tree.operands for field in fields_in(operand)]


class _Parser:
    """Recursive descent, with a method for each rule of the grammar."""

    def __init__(self, text: str, subject: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"The {subject} must be text, not {type(text).__name__}.")
        self._subject = subject
        self._length = len(text)
        if len(text) > MAX_LENGTH:
            self._fail(f"the limit is {MAX_LENGTH:,} characters", MAX_LENGTH)
        if found := _UNSTORABLE.search(text):
            self._fail(f"{found[0]!a} is not allowed", found.start())
        self._tokens = _TOKEN.finditer(text)
        self._token = next(self._tokens, None)
        self._comparisons = 0

    def disjunction(self, depth: int) -> Filter:
        operands = tuple(self._conjunction(depth) for _ in self._separated_by("or"))
        return Or(operands) if len(operands) > 1 else operands[0]

    def _conjunction(self, depth: int) -> Filter:
        operands = tuple(self._term(depth) for _ in self._separated_by("and"))
        return And(operands) if len(operands) > 1 else operands[0]

    def _term(self, depth: int) -> Filter:
        if depth > MAX_DEPTH:
            self._fail(f"parentheses and 'not' may nest only {MAX_DEPTH} deep")
        if self.accept("not"):
            return Not(self._term(depth + 1))
        if self.accept("("):
            inner = self.disjunction(depth + 1)
            self._expect(")")
            return inner
        return self._comparison()

    def _comparison(self) -> Filter:
        self._comparisons += 1
        if self._comparisons > MAX_COMPARISONS:
            self._fail(f"the limit is {MAX_COMPARISONS} comparisons; try 'in (...)'")
        position, field = self._position(), self.field()
        if self.accept("is"):
            present = Comparison(field, "is not null", (), position)
            negated = self.accept("not")
            self._expect("null")
            return present if negated else Not(present)
        if self.accept("not"):
            self._expect("in")
            return Comparison(field, "not in", self._values(), position)
        if self.accept("in"):
            return Comparison(field, "in", self._values(), position)
        for written in ("==", "=", "!=", "<", "<=", ">", ">=", "contains"):
            if self.accept(written):
                operator = {"==": "in", "=": "in", "!=": "not in"}.get(written, written)
                return Comparison(field, operator, (self._value(),), position)
        self._unexpected("a comparison such as ==, <, 'in', 'contains' or 'is null'")

    def field(self) -> Field:
        for statistic in ("min", "max"):
            if self.accept(statistic):
                self._expect("(")
                position, series = self._position(), self._plain_field()
                if not isinstance(series, Metric):
                    self._fail(f"{statistic}() takes a series, such as validation.loss", position)
                self._expect(")")
                return Metric(series.group, series.name, statistic)
        return self._plain_field()

    def _plain_field(self) -> Field:
        if path := self._take("path"):
            name = _unquoted(path["tail"])
            if path["head"] == "hparams":
                return Hparam(name)
            return Metric(_unquoted(path["head"]), name)
        if not (word := self._take("word")):
            self._unexpected("a field such as hparams.lr or validation.loss")
        name = _ALIASES.get(word[0], word[0])
        if name not in ATTRIBUTES:
            near = difflib.get_close_matches(name, [*ATTRIBUTES, *_ALIASES], n=1, cutoff=0.7)
            guess = near[0] if near else "hparams.NAME or GROUP.NAME, such as training.loss"
            self._fail(f"there is no field {_shown(name)}; try {guess}", word.start())
        return Attribute(name)

    def _values(self) -> tuple[float | str, ...]:
        self._expect("(")
        values = tuple(self._value() for _ in self._separated_by(","))
        self._expect(")")
        return values

    def _value(self) -> float | str:
        if number := self._take("number"):
            value = float(number[0])
            # An integer that a float would round keeps its digits.
            is_long = 2**53 <= abs(value) < math.inf and number[0].lstrip("+-").isdecimal()
            return int(number[0]) if is_long else value
        if string := self._take("string"):
            return _unquoted(string[0])
        for word, value in _CONSTANTS.items():
            if self.accept(word):
                return value
        position = self._position()
        if any(map(self.accept, ("null", "none", "nan"))):
            self._fail("only 'is null' matches a missing value or NaN", position)
        self._unexpected("a number, text in quotes, true or false")

    def items(self) -> Iterator[None]:
        """Yield once for each item of a list that makes up the whole text."""
        yield from self._separated_by(",")
        self.expect_end("a comma")

    def accept(self, word: str) -> bool:
        """Step over a symbol, or a keyword in any case, if it comes next."""
        if self._token is None or self._token[0].lower() != word:
            return False
        self._token = next(self._tokens, None)
        return True

    def at_end(self) -> bool:
        return self._token is None

    def expect_end(self, alternative: str) -> None:
        if not self.at_end():
            self._unexpected(f"{alternative} or the end")

    def _separated_by(self, separator: str) -> Iterator[None]:
        yield
        while self.accept(separator):
            yield

    def _take(self, kind: str) -> re.Match[str] | None:
        token = self._token
        if token is None or token[kind] is None:
            return None
        self._token = next(self._tokens, None)
        return token

    def _expect(self, word: str) -> None:
        if not self.accept(word):
            self._unexpected(repr(word))

    def _unexpected(self, wanted: str) -> NoReturn:
        if self._token is None:
            self._fail(f"expected {wanted}, but it ends there")
        if self._token["stray"] in ("'", '"'):
            self._fail("this quote is never closed")
        self._fail(f"expected {wanted}, not {_shown(self._token[0])}")

    def _position(self) -> int:
        return self._length if self._token is None else self._token.start()

    def _fail(self, cause: str, position: int | None = None) -> NoReturn:
        raise InvalidFilter(
            cause, self._position() if position is None else position, self._subject
        )


def _unquoted(text: str) -> str:
    return _QUOTED_PART.sub(lambda part: re.sub(r"""\\([\\"'])""", r"\1", part[0][1:-1]), text)


def _spelled(name: str, bare: str) -> str:
    """A name as a filter would have it: in quotes, unless it fits the pattern."""
    if re.fullmatch(bare, name):
        return name
    return '"{}"'.format(name.replace("\\", "\\\\").replace('"', '\\"'))


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")
