"""What an unquoted word means under YAML 1.2's core schema."""

import re

Scalar = str | int | float | bool | None

YAML_1_1_BOOLEANS = {
    spelling: meaning
    for word, meaning in {"yes": True, "no": False, "on": True, "off": False}.items()
    for spelling in (word, word.title(), word.upper())
}

_KEYWORDS: dict[str, Scalar] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
# Underscores between digits are a YAML 1.1 habit that Determined also accepts.
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED_INTEGER = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_LEADING_ZERO = re.compile(r"[-+]?0[0-9]+")
# Python refuses to convert integers of thousands of digits.
_LONGEST_NUMBER = 100


def meaning_of(word: str) -> Scalar:
    if len(word) > _LONGEST_NUMBER:
        return word
    if _INTEGER.fullmatch(word):
        return int(word)
    if _PREFIXED_INTEGER.fullmatch(word):
        return int(word, 0)
    if _FLOAT.fullmatch(word):
        return float(word)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return _KEYWORDS.get(word, word)


def doubt_about(word: str) -> str | None:
    """Say how a word is read, if its writer may well have meant something else."""
    if word in YAML_1_1_BOOLEANS:
        boolean = str(YAML_1_1_BOOLEANS[word]).lower()
        return f'is read as the text "{word}"; write {boolean} for a boolean, or put it in quotes'
    if _LEADING_ZERO.fullmatch(word):
        return f"is read as {meaning_of(word)}; drop the leading zero, or put it in quotes"
    return None
