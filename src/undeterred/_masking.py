"""Keep credentials out of what is recorded: by their names, their values, or a URL's shape."""

import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "********"
# It only says where a secret is to be found, so it is no secret itself.
VARIABLE_REFERENCE = re.compile(r"\$\{?\w+\}?")

# Anything shorter would turn up in ordinary text by chance.
_SHORTEST_SECRET = 8
_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")
_SECRET_NAME = re.compile(
    r"""(
        password | passwd | passphrase | secret | credentials? | connection_string | authorization
        | (^|_)(pass|pat|auth|sig|signature)
        | (api|access|secret|private|account|license|auth|app|wandb)_?key(_id)?
        | token
    )$""",
    re.VERBOSE,
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(pad|padding|bos|eos|sos|eot|unk|sep|cls|mask|blank|start|end|stop|special|image"
    r"|placeholder|initializer|class|instance|next|first|last|per)_token$"
)
_ASSIGNED_NAME = re.compile(r"(?<![\w.-])([\w.-]+)=(?=.)")
# A password, or a user name long enough to be a token. Templates such as `{password}` stay.
_URL_CREDENTIALS = re.compile(r"(?<=://)([^/\s:@{<]*:[^/\s{<$\"'][^/\s\"']*|[\w%.~-]{16,})@")
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w-]+)=[^&\s{<$\"'][^&\s\"']*")
# A password may hold a slash, as AWS's secret keys do. A port is not a password.
_LOGIN = re.compile(r"(?<=://)(?:[^/:@\[]*:(?!\d+[/?])[^@]*@)?(?:[^/?]*@)?")
_UP_TO_LAST_AT = re.compile(r"(?<=://).*@")
# In these, what comes before the @ is a container.
_AZURE = re.compile(r"(abfs|wasb)s?://[a-z0-9-]+@")
# Any other parameter might be a signature or a token, under whatever name.
_HARMLESS_PARAMETERS = ("id", "v", "version", "versionid", "generation", "ref", "revision")

_DATABASE_PASSWORD = re.compile(r"://[^:/]*:(.+)@|[?&](?:ssl)?password=([^&]+)")


def is_secret(name: str) -> bool:
    """`hf_token` and `apiKey` are, and `max_tokens`, `pad_token` and `sort_key` are not."""
    words = _WORD_BREAK.sub("_", name).lower()
    if name.isupper() and words.endswith("_key"):  # As in OPENAI_KEY.
        return True
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY_TOKEN.search(words)


def without_credentials(url: str, *, path_may_hold_at: bool = True) -> str:
    """Without its user, password and fragment, and with only the parameters that name a version.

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
    """`NAME=value`, with the value hidden if the name is a secret's. `NAME=$OTHER` stays."""
    start = _secret_starts(text)
    if start is None or VARIABLE_REFERENCE.fullmatch(text[start:]):
        return _masked_urls(text)
    return text[:start] + MASK


class Masker:
    """Hides the secrets of this process's environment and command line, and the `known` ones."""

    def __init__(self, variables: Mapping[str, str] = os.environ, known: Iterable[str] = ()):
        self._variables = variables
        self._known = [*known, *(arg[start:] for arg, start in _in_command(sys.argv) if start >= 0)]
        self._secrets: list[str] = []
        self._variables_seen = -1

    def text(self, text: str) -> str:
        if len(self._variables) != self._variables_seen:  # Such as after loading a `.env` file.
            self._learn()
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _masked_urls(text)

    def command(self, argv: Sequence[str]) -> list[str]:
        return [self.text(a if start < 0 else a[:start] + MASK) for a, start in _in_command(argv)]

    def value(self, value: Any, name: str = "") -> Any:
        """A copy of a value in JSON's types, in which text under a secret's name is hidden too."""
        if isinstance(value, Mapping):
            return {key: self.value(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, name) for item in value]
        if isinstance(value, str):
            return MASK if value and is_secret(name) else self.text(value)
        return value

    def _learn(self) -> None:
        variables = dict(self._variables)
        values = [*self._known, *(value for name, value in variables.items() if is_secret(name))]
        values += _of_database(variables.get("UNDETERRED_DATABASE", "").strip())
        lines = {line for value in values for line in value.splitlines()}
        secrets = (s for s in lines if len(s) >= _SHORTEST_SECRET and not _is_a_path(s))
        # The longest first, since one may hold another.
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._variables_seen = len(variables)


def _of_database(url: str) -> list[str]:
    """Its password, as written and as meant. A short one is hidden only with the whole URL."""
    written = [found[1] or found[2] for found in _DATABASE_PASSWORD.finditer(url)]
    return [url, *written, *map(urllib.parse.unquote, written)] if written else []


def _in_command(argv: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Each argument, and where in it a secret starts, or -1."""
    for previous, argument in zip(("", *argv), argv, strict=False):
        follows_flag = previous.startswith("-") and "=" not in previous and is_secret(previous)
        start = 0 if follows_flag and not argument.startswith("--") else _secret_starts(argument)
        yield argument, -1 if start is None else start


def _secret_starts(text: str) -> int | None:
    return next((n.end() for n in _ASSIGNED_NAME.finditer(text) if is_secret(n[1])), None)


def _is_a_path(text: str) -> bool:
    """A variable such as GOOGLE_APPLICATION_CREDENTIALS only says where a secret is."""
    return text.startswith("/") and os.path.exists(text)  # noqa: PTH110 - Path's raises if too long.


def _masked_urls(text: str) -> str:
    if "://" not in text:
        return text
    text = _URL_CREDENTIALS.sub(f"{MASK}@", text)
    return _URL_PARAMETER.sub(lambda p: f"{p[1]}={MASK}" if is_secret(p[1]) else p[0], text)
