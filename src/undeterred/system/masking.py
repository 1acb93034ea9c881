"""Hide secrets in texts, values and URLs. `secret_detection` decides what is one."""

import json
import os
import posix
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from undeterred.system import secret_detection

MASK = "********"

# Each secret costs every later line a search, and a script may print a new signed URL on each line.
# A secret past these limits is still hidden wherever its name or its shape gives it away.
_MOST_LEARNT_FROM_TEXT, _MOST_LEARNT_FROM_VALUES = 100, 1000

_COLOUR = re.compile(r"\x1b\[[\d;:]*m")
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
# A password may hold a slash, as AWS's secret keys do. A port is not a password.
_LOGIN = re.compile(r"(?<=://)(?:[^/:@\[]*:(?!\d+[/?])[^@]*@)?(?:[^/?]*@)?")
_UP_TO_LAST_AT = re.compile(r"(?<=://).*@")
# In these, what comes before the @ is a container.
_AZURE = re.compile(r"(abfs|wasb)s?://[a-z0-9-]+@")
# Any other parameter might be a signature or a token, under whatever name.
_HARMLESS_PARAMETERS = ("id", "v", "version", "versionid", "generation", "ref", "revision")

_remembered: frozenset[str] = frozenset()


def secrets_in(value: Any, name: str = "") -> set[str]:
    """The secret texts anywhere in a structure of JSON's types."""
    found = set()
    for own, leaf in secret_detection.named_leaves(value, name):
        if (start := secret_detection.secret_start(own, leaf)) is not None:
            found.add(str(leaf)[start:])
        elif isinstance(leaf, str):
            found |= secrets_in_text(leaf)
    return found


def secrets_in_text(text: str) -> set[str]:
    """The secrets that code, a config, a diff or a log spells out, each as it is written there."""
    return {
        secret
        for start, end in secret_detection.secret_spans(text)
        if MASK not in (secret := text[start:end])
    }


def remember(secrets: Iterable[str]) -> None:
    """Have every default masker of this process hide these from now on."""
    global _remembered
    if new := set(secrets) - _remembered:
        _remembered |= new


def remembered() -> frozenset[str]:
    """What the default maskers know. It stays the same object until they learn more."""
    return _remembered


def without_credentials(url: str, *, path_may_hold_at: bool = True) -> str:
    """Return a URL without its login, its fragment, or any parameter that names no version.

    A path such as `model@v2` cannot be told from a password that holds both `@` and `/`.
    """
    if "://" not in url:
        return url
    login = _LOGIN if path_may_hold_at else _UP_TO_LAST_AT
    anonymous = url if _AZURE.match(url) else login.sub("", url, count=1)
    address, _, query = anonymous.partition("#")[0].partition("?")
    kept = [p for p in query.split("&") if p.partition("=")[0].lower() in _HARMLESS_PARAMETERS]
    return f"{address}?{'&'.join(kept)}" if kept else address


def masked_assignment(text: str) -> str:
    """Mask the value in `NAME=value` if it is a secret. `NAME=$OTHER` stays."""
    return str(Masker({}).value(text))


class Masker:
    """Hides the secrets that a text or a value gives away, there and in whatever comes later.

    It starts with `known`, and the secrets of `variables` and of the command line. Without
    `variables` it has this process's environment, and what was remembered. A default masker, one
    without arguments, also remembers what it learns.
    """

    def __init__(self, variables: Mapping[str, str] | None = None, known: Iterable[str] = ()):
        # The dict behind `os.environ` is compared in a microsecond, and `os.environ` in a hundred.
        self._variables: Mapping[Any, Any] = posix.environ if variables is None else variables
        self._seen: dict[Any, Any] | None = None
        self._given = frozenset(known)
        self._is_default = variables is None and not self._given
        self._learnt: frozenset[str] = frozenset()
        self._sources: tuple[frozenset[str], ...] = ()
        self._known: frozenset[str] = frozenset()
        self._spellings: set[str] = set()

    def add(self, secrets: Iterable[str]) -> None:
        """Hide these secrets too, from now on."""
        if self._is_default:
            remember(secrets)
        elif new := set(secrets) - self._learnt:
            self._learnt |= new

    def text(self, text: str) -> str:
        # A highlighter may colour a secret in parts. Text that holds none keeps its colours.
        bare = _COLOUR.sub("", text) if "\x1b" in text else text
        self._refresh()
        if spans := secret_detection.secret_spans(bare, self._known):
            self._learn({bare[start:end] for start, end in spans}, _MOST_LEARNT_FROM_TEXT)
        masked = self._blanked(bare, spans)
        return text if masked == bare else masked

    def lines(self, lines: list[str]) -> list[str]:
        """Mask lines as one text, so that a private key's are seen to follow its header."""
        text = "\n".join(lines)
        shown = lines if (masked := self.text(text)) == text else masked.split("\n")
        if self._known.isdisjoint(shown):
            return shown
        return [MASK if line and line in self._known else line for line in shown]

    def command(self, argv: Sequence[str]) -> list[str]:
        return list(self.value(argv))

    def value(self, value: Any, name: str = "") -> Any:
        """A masked copy of a value in JSON's types. A secret in one part is hidden in all."""
        self._learn(secrets_in(value, name), _MOST_LEARNT_FROM_VALUES)
        return self._masked(value, name)

    def data(self, encoded: bytes) -> bytes:
        """Mask JSON that may be data, in which `token` and `secret` are words like any other."""
        self._refresh()
        text = encoded.decode()
        spans = secret_detection.setting_spans(text, self._known)
        found = secret_detection.secrets_in_data(text)
        self._learn(found | {text[start:end] for start, end in spans}, _MOST_LEARNT_FROM_TEXT)
        if not found and self._blanked(text, [*spans, *secret_detection.token_spans(text)]) == text:
            return encoded
        named = {start for start, _ in spans}

        def masked(literal: re.Match[str]) -> str:
            given = json.loads(literal[0])
            is_named = literal.start() + 1 in named or given in found
            shown = MASK if is_named else self._blanked(given, secret_detection.token_spans(given))
            return literal[0] if shown == given else json.dumps(shown)

        return _JSON_STRING.sub(masked, text).encode()

    def _learn(self, found: set[str], limit: int) -> None:
        learnt = _remembered if self._is_default else self._learnt
        new = sorted(secret for secret in found - learnt if MASK not in secret)
        self.add(new[: max(0, limit - len(learnt))])
        self._refresh()

    def _masked(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {
                key: self._masked(item, own)
                for key, own, item in secret_detection.named_entries(value, name)
            }
        if isinstance(value, list | tuple):
            return [
                self._masked(item, own) for own, item in secret_detection.named_items(value, name)
            ]
        if (start := secret_detection.secret_start(name, value)) is not None:
            return str(value)[:start] + MASK
        return self.text(value) if isinstance(value, str) else value

    def _refresh(self) -> None:
        """Take up changes of the environment, and the secrets that have been added."""
        if self._variables != self._seen:
            seen = dict(self._variables)
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in seen.items()}
            self.add(secrets_in(variables) | secrets_in(sys.argv))
            self.add(
                secret_detection.database_secrets(variables.get("UNDETERRED_DATABASE", "").strip())
            )
            self._seen = seen
        sources = self._learnt, _remembered if self._variables is posix.environ else self._given
        if sources != self._sources:
            known = self._given.union(*sources)
            printed = {
                spelling for secret in known for spelling in secret_detection.spellings(secret)
            }
            self._known, self._spellings, self._sources = known, printed, sources

    def _blanked(self, text: str, spans: list[tuple[int, int]]) -> str:
        """The text with a mask at these spans and over each known secret. They may overlap."""
        for spelling in self._spellings:
            if spelling in text:
                spans = spans + [m.span() for m in re.finditer(re.escape(spelling), text)]
        if not spans:
            return text
        pieces, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                pieces += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*pieces, text[done:]])
