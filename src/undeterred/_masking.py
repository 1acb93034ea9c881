"""Decide what is a secret, and hide it.

A value is judged with its name: the surer the name, the less the value must look like a
credential. Only a token of a well-known shape, and a URL's password, need no name.
"""

import enum
import functools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "********"
# It only says where a secret is to be found, so it is no secret itself.
VARIABLE_REFERENCE = re.compile(r"\$\{?\w+\}?")

# Names, as lower-case words joined by `_`.

_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")
_ISSUER = """(
    api | access | secret | private | auth | oauth | account | license | subscription | signing
    | encryption | refresh | bearer | bot | admin | db | database | smtp | ftp | ssh | proxy | mysql
    | redis | hf | hub | hugging_?face | wandb | comet | neptune | mlflow | clearml | kaggle
    | openai | anthropic | gemini | cohere | github | gh | gitlab | slack | telegram | discord | aws
    | azure | sas
)"""
_PASSWORD = r"password | passwd | passphrase | _pwd | _pw"
_SURE = rf"""(
    {_PASSWORD} | secret | credential | connection_string | authorization
    | (^|_){_ISSUER}_?(key(_id)? | token | pass | pat | auth)
)"""
_SURE_NAME = re.compile(rf"{_SURE}(?<!_token)s$ | {_SURE}$ | ^(pwd|pass)$", re.VERBOSE)
_PASSWORD_NAME = re.compile(rf"({_PASSWORD})$", re.VERBOSE)
_POSSIBLE_NAME = re.compile(
    rf"{_SURE}s?[_\d] | (^|_)(key|pass|pat|auth|sig|signature|cookie)$ | webhook", re.VERBOSE
)
_ORDINARY_NAME = re.compile(
    r"""(^|_)(
        ( pad | padding | bos | eos | sos | eot | unk | sep | cls | mask | blank | start | end
        | stop | special | image | placeholder | initializer | modifier | trigger | class | instance
        | pool | pooling | next | first | last | per )_token
        | ( sort | cache | hash | primary | foreign | partition | group | shard | dedup | object
        | s3 | run | experiment | model | dataset | checkpoint | idempotency | public | rng )_key
        | (model|data|dataset|config|code)_(sig|signature)
    )$""",
    re.VERBOSE,
)

# Values.

_SCHEME = r"(?:(?i:bearer|basic|token)[ ]+)"
_STAND_IN = re.compile(
    rf"""{_SCHEME}?(
        (?i: true | false | yes | no | on | off | none | null | nil | auto | default | empty | unset
           | required | optional | dummy | todo | your[-_ ].* | (\w+[-_])?x{{3,}} )
        | \W* | -?\d{{1,3}}(\.\d+)? | .*(\*{{4}}|\.\.\.) | <.*> | \[[A-Z_]+\] | %(\(\w+\))?s
        | \$[A-Z_][A-Z_\d]* | \$[a-z_]+ | \$\(.* | \$?\{{[^"]*\}}                # A template.
        | [A-Z_\d]+_(KEY|TOKEN|SECRET|PASSWORD)                                  # A variable's name.
        | (~|\.\.?)/\S* | (/[a-z\d_.-]+){{2,}}/? | \S*\.(json|pem|key|txt|ya?ml|ini|cfg|env|pt)
    )""",
    re.VERBOSE,
)
_WORD = r"(?:[A-Z]?[a-z]{1,12}|[A-Z]{1,12})"
_WORD_OR_NUMBER = re.compile(rf"{_WORD}|[\d.]{{1,9}}")
_VOCABULARY = re.compile(
    rf".{{,5}} | [\s<\[#].* | .*[^ -~].* | {_WORD}([_.]({_WORD}|\d+))*\W* | -?[\d.]+(e-?\d+)?[a-z%/]*",
    re.VERBOSE | re.DOTALL,
)
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
_LONG_RUN = re.compile(r"[A-Za-z\d]{12,}")
_PUBLIC_KEY = re.compile(r"ssh-|ecdsa-|-----BEGIN (PUBLIC|CERT)")

# Secrets in text. In each pattern, the last group that matched is the secret.

_TOKEN = re.compile(
    r"""(?<![A-Za-z\d_])(?:
        ( (?:hf|api_org|gh[pousr]|gsk|r8|npm|[sr]k_live|[sr]k_test)_[A-Za-z\d]{16,}
        | (?:sk-|github_pat_|glpat-|xox[a-z]-|xapp-|xai-|pypi-AgE|wandb_v1_|ya29\.)[\w-]{16,}
        | AIza[\w-]{35} | (?<!-)eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,} )
        | Bearer[ ]+([\w.~+/-]{12,}=*)
    )""",
    re.VERBOSE | re.ASCII,
)
_ISSUED = re.compile(
    r"""\b((?:AKIA|ASIA)[A-Z\d]{16}|hf_[A-Za-z]{34})\b
    | (?: hooks\.slack\.com/\w+/ | discord(?:app)?\.com/api/webhooks/ | api\.telegram\.org/bot
        | \.webhook\.office\.com/ )([\w/:@-]{16,})""",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----((?:(?!-----).)*)", re.DOTALL)
_KEY_LINE = re.compile(r"\\[nr]|^\+|([A-Za-z\d+/]{16,}=*)", re.MULTILINE)
# With a password, or a user name long enough to be a token. Templates such as `{password}` stay.
_URL_LOGIN = re.compile(
    r"://([^/\s:@{<]*:(?!\d+[/?])[^\s{<$\"'][^\s\"'/]*(?:/[^\s\"'@:]*)?|[\w%.~-]{16,})@"
)
_MAY_NAME_A_SECRET = re.compile(
    r"token|key|pass|pw|secret|credential|auth|sig|_pat|hook|cookie|_str"
)
_NAME = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{2,100})(?:
        (?:\\?["']\]?)?[ \t]*(?::[ ]*(?:Optional\[str\]|str(?:[ ]\|[ ]None)?)[ ]*)?
        (?P<sign>=(?!=)|:(?![:/=]))
        | ["'],(?:[^()]{,200}?\bdefault[ ]?(?P<default>=))?
        | (?=[ ]+[^\s=:-])
    )[ \t]*""",
    re.VERBOSE,
)
_LOOKUP = ("getenv(", "putenv(", "environ.get(", "setdefault(")
# A quote that a comma or a `+` follows is one that closes, as in `print("password:", password)`.
_QUOTED = re.compile(
    r"""[rbuf]?(\\?["'])(?![\s,)]|\+[\w.()]+\+|\.format)((?:(?!\1)(?:[^\\\n]|\\.))+)\1"""
)
_BARE = re.compile(rf"{_SCHEME}?[^\s\"'`]+")
_END_OF_BARE = re.compile(r"[,;)}\]\\]|&(?=\w+=)|&&")
_END_OF_LINE = re.compile(r"[ \t]*(\r?$|[ \t]#)", re.MULTILINE)
_LINE_START = re.compile(r"(^|\n)[-+ \t#]*(export |ENV )?$")
_CALL = re.compile(r"[\w.]*[(\[{]")
_VARIABLE = re.compile(
    r"[A-Za-z_]+(\.[A-Za-z_]\w*)*|\w*(?i:key|token|pass|pw|secret)[a-z_]*\d?|\d+"
)
_TYPE = re.compile(r"str|bytes|int|bool|dict|list|string|([A-Z][a-z]+)+|\w+(\.\w+)+")

_CREDENTIAL_FILE = re.compile(
    r"""(^|/)(
        (\.ssh|\.gnupg|\.aws|\.azure|\.kube|\.kaggle|\.secrets|\.config/(gcloud|gh|rclone))/.*
        | \.env([._-][^/]*)? | [^/]+\.env | \.envrc | [._]netrc | \.pgpass | \.pypirc | \.npmrc
        | \.git-credentials | \.s3cfg | \.boto | \.my\.cnf | \.htpasswd | \.vault-token
        | \.docker/config\.json | \.?huggingface/(stored_)?tokens? | \.?(kaggle\.json|rclone\.conf)
        | \.?clearml\.conf | \.comet\.config | \.databrickscfg | id_(rsa|dsa|ecdsa|ed25519)
        | \.?(secrets?|credentials?|creds|client_secret[^/]*)(\.(json|ya?ml|toml|ini|cfg|txt))?
        | \.?((hf|wandb|openai|github|api|access|auth)[-_]?)+(token|key)s?(\.txt)? | \.token
        | [^/]+\.(p12|pfx|jks|ppk|keytab)
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
_TEMPLATE_FILE = re.compile(r"(^|[/._-])(example|sample|template|tpl|dist)(\.env)?$")
_CREDENTIAL_HEAD = re.compile(
    rb"""^\W*-----BEGIN[ ][A-Z ]*PRIVATE[ ]KEY
    | ^\W*\{[^{]*"type":\s*"(service_account|authorized_user)" """,
    re.VERBOSE,
)

# A password may hold a slash, as AWS's secret keys do. A port is not a password.
_LOGIN = re.compile(r"(?<=://)(?:[^/:@\[]*:(?!\d+[/?])[^@]*@)?(?:[^/?]*@)?")
_UP_TO_LAST_AT = re.compile(r"(?<=://).*@")
# In these, what comes before the @ is a container.
_AZURE = re.compile(r"(abfs|wasb)s?://[a-z0-9-]+@")
# Any other parameter might be a signature or a token, under whatever name.
_HARMLESS_PARAMETERS = ("id", "v", "version", "versionid", "generation", "ref", "revision")
_DATABASE_PASSWORD = re.compile(r"://[^:/]*:(.+)@|[?&](?:ssl)?password=([^&]+)")

_remembered: frozenset[str] = frozenset()


class _Name(enum.Enum):
    """How surely a name is that of a secret."""

    ORDINARY = enum.auto()
    POSSIBLE = enum.auto()  # Such as `sig` or `foo_key`: a secret if its value looks random.
    LIKELY = enum.auto()  # Such as `token`: a secret unless its value is a word or a marker.
    SURE = enum.auto()  # Such as `password`: a secret unless its value only stands in for one.


def is_secret(name: str, value: str = "a-secret-0123456789") -> bool:
    """Whether a value is a credential as a whole: `hf_token="abc"` is, `pool_token="cls"` not."""
    kind = _kind_of(name)
    if kind is not _Name.ORDINARY and not _STAND_IN.fullmatch(value) and not _is_a_path(value):
        if kind is _Name.SURE or ("webhook" in name.lower() and value.startswith("http")):
            return True
        if kind is _Name.LIKELY and not _VOCABULARY.fullmatch(value):
            return True
        if "://" not in value and not _PUBLIC_KEY.match(value) and _looks_random(value):
            return True
    return (0, len(value)) in _shaped(value) or bool(_PRIVATE_KEY.match(value))


def secrets_in(value: Any, name: str = "") -> set[str]:
    """The secret texts anywhere in a structure of JSON's types."""
    if isinstance(value, Mapping):
        return {s for key, item in value.items() for s in secrets_in(item, _within(name, key))}
    if isinstance(value, list | tuple):
        return {s for own, item in _named_items(value, name) for s in secrets_in(item, own)}
    if _is_whole_secret(name, value):
        return {str(value)}
    if not isinstance(value, str):
        return set()
    assigned, _, text = value.partition("=")
    if re.fullmatch(r"[\w.+-]+", assigned) and is_secret(assigned, text):
        return {text}
    return secrets_in_text(value)


def secrets_in_text(text: str) -> set[str]:
    """The secrets that code, a config, a diff or a log spells out, each as it is written there."""
    return {text[start:end] for start, end in _places(text) if MASK not in text[start:end]}


def is_credential_file(relative_path: str, head: bytes) -> bool:
    """Whether a file exists to hold credentials, by its path and its first bytes."""
    is_named = _CREDENTIAL_FILE.search(relative_path) and not _TEMPLATE_FILE.search(relative_path)
    return bool(is_named or _CREDENTIAL_HEAD.match(head))


def remember(secrets: Iterable[str]) -> None:
    """Have every masker of this process hide these from now on."""
    global _remembered
    if new := set(secrets) - _remembered:
        _remembered |= new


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
    """`NAME=value`, with the value hidden if it is a secret. `NAME=$OTHER` stays."""
    name, _, value = text.partition("=")
    return f"{name}={MASK}" if is_secret(name, value) else Masker({}).text(text)


class Masker:
    """Hides the secrets that a text or a value shows to be ones, and those known beforehand.

    Known are `known`, what was remembered, and the secrets of `variables` and the command line.
    """

    def __init__(self, variables: Mapping[str, str] = os.environ, known: Iterable[str] = ()):
        self._variables = variables
        self._own = {*known, *secrets_in(sys.argv)}
        self._seen: tuple[int, frozenset[str]] | None = None
        self._known: set[str] = set()
        self._spellings: list[str] = []

    def text(self, text: str) -> str:
        if self._seen != (seen := (len(self._variables), _remembered)):
            self._learn()
            self._seen = seen
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        pieces, done = [], 0
        for start, end in sorted(_places(text, self._known)):
            if start >= done:
                pieces += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def command(self, argv: Sequence[str]) -> list[str]:
        return list(self.value(list(argv)))

    def value(self, value: Any, name: str = "") -> Any:
        """A masked copy of a value in JSON's types. A secret in one part is hidden in all."""
        self._own |= secrets_in(value, name)
        self._seen = None
        return self._masked(value, name)

    def _masked(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: self._masked(item, _within(name, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(item, own) for own, item in _named_items(value, name)]
        if _is_whole_secret(name, value):
            return MASK
        return self.text(value) if isinstance(value, str) else value

    def _learn(self) -> None:
        variables = dict(self._variables)
        self._own |= secrets_in(variables)
        self._own.update(_of_database(variables.get("UNDETERRED_DATABASE", "").strip()))
        self._known = self._own | _remembered
        spellings = {spelling for secret in self._known for spelling in _spellings(secret)}
        # The longest first, since one may hold another.
        self._spellings = sorted(spellings, key=len, reverse=True)


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> _Name:
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    if name == "PWD" or _ORDINARY_NAME.search(words):
        return _Name.ORDINARY
    if _SURE_NAME.search(words):
        return _Name.SURE
    if words.endswith("token") or (name.isupper() and words.endswith(("_key", "_pass", "_pat"))):
        return _Name.LIKELY
    return _Name.POSSIBLE if _POSSIBLE_NAME.search(words) else _Name.ORDINARY


def _within(section: str, key: object) -> str:
    """A key's name with its section's, which tells `wandb.key` from `sort.key`."""
    return f"{section.rpartition('.')[2]}.{key}" if section else str(key)


def _named_items(items: Sequence[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Each item with its name: the list's, or in a command line the flag before it."""
    for previous, item in zip((None, *items), items, strict=False):
        is_flag = isinstance(previous, str) and previous.startswith("-") and "=" not in previous
        yield previous if is_flag and not str(item).startswith("--") else name, item


def _is_whole_secret(name: str, value: Any) -> bool:
    if type(value) is int:  # YAML reads a password of digits as a number.
        return bool(_PASSWORD_NAME.search(name.lower())) and is_secret(name, str(value))
    return isinstance(value, str) and is_secret(name, value)


def _looks_random(text: str) -> bool:
    """Whether a text holds a long run that no word explains. A digest does too, so ask its name."""
    for run in _LONG_RUN.findall(text):
        digits, capitals = sum(map(str.isdigit, run)), sum(map(str.isupper, run))
        if 3 <= digits < len(run) or (len(run) >= 16 and 0.3 < capitals / len(run) < 0.8):
            return True
    return bool(_UUID.fullmatch(text))


def _is_a_path(text: str) -> bool:
    """A variable such as GOOGLE_APPLICATION_CREDENTIALS only says where a secret is."""
    return text.startswith("/") and os.path.exists(text)  # noqa: PTH110 - Path's raises if too long.


def _of_database(url: str) -> list[str]:
    """Its password, as written and as meant. A short one is hidden only with the whole URL."""
    written = [found[1] or found[2] for found in _DATABASE_PASSWORD.finditer(url)]
    return [url, *written, *map(urllib.parse.unquote, written)] if written else []


def _spellings(secret: str) -> set[str]:
    """The forms in which a secret gets printed, but for those that ordinary text may hold."""
    parts = {secret, re.sub(rf"^({_SCHEME}|[^:/]*:(?!/))", "", secret)}  # Without a scheme or user.
    parts |= set(map(urllib.parse.unquote, parts))
    parts.update(line.strip() for line in secret.splitlines() if not line.startswith("-----"))
    if path := re.fullmatch(r"https?://[^/]+(/.{16,})", secret):  # HTTP errors name it alone.
        parts.add(path[1])
    quote = functools.partial(urllib.parse.quote, errors="replace")
    return {
        spelling
        for part in parts
        if len(part) >= 6 and not _WORD_OR_NUMBER.fullmatch(part) and not _STAND_IN.fullmatch(part)
        for spelling in (
            *(part, repr(part)[1:-1], json.dumps(part)[1:-1]),
            *(quote(part), quote(part, safe=""), quote(part, safe=" ").replace(" ", "+")),
        )
    }


def _places(text: str, known: Iterable[str] = ()) -> list[tuple[int, int]]:
    """Where each secret starts and ends that the text itself shows to be one."""
    places = _shaped(text)
    if _MAY_NAME_A_SECRET.search(text.lower()):
        places += _named(text, known)
    return places


def _shaped(text: str) -> list[tuple[int, int]]:
    found = [m for m in _TOKEN.finditer(text) if _looks_random(m[m.lastindex or 0])]
    found += _ISSUED.finditer(text)
    if "://" in text and not _AZURE.match(text):
        found += _URL_LOGIN.finditer(text)
    if "PRIVATE KEY" in text:
        for key in _PRIVATE_KEY.finditer(text):
            found += (m for m in _KEY_LINE.finditer(text, *key.span(1)) if m[1])
    return [m.span(m.lastindex or 0) for m in found]


def _named(text: str, known: Iterable[str]) -> Iterator[tuple[int, int]]:
    """The places of literals after a secret's name, as in `password: x` or `--password x`."""
    done = 0
    for named in _NAME.finditer(text):
        name, start = named["name"], named.end()
        if start < done or _kind_of(name) is _Name.ORDINARY:
            continue
        before = text[max(0, named.start() - 40) : named.start()]
        is_flag = name.startswith("--") and not text.startswith("-", start + 1)
        if not (named["sign"] or named["default"] or is_flag or before[:-1].endswith(_LOOKUP)):
            continue
        if quoted := _QUOTED.match(text, start):
            start, done = quoted.span(2)
            if is_secret(name, quoted[2]):
                yield start, done
        elif (bare := _BARE.match(text, start)) and not named["default"] and "," not in named[0]:
            value, done = bare[0], bare.end()
            is_setting = (
                (name.isupper() and f"{name}=" == named[0].lstrip(" ")) or named[0] == f"{name}: "
            ) and bool(_LINE_START.search(before) and _END_OF_LINE.match(text, done))
            if not is_setting or value.endswith(","):
                value, is_setting = _END_OF_BARE.split(value, maxsplit=1)[0], False
            is_in_url = before.endswith(("?", "&"))
            if _CALL.match(value) or (is_setting and _TYPE.fullmatch(value)):
                is_literal = False
            else:
                is_literal = is_setting or is_in_url or not _VARIABLE.fullmatch(value)
            is_signature = is_in_url and name.lower().endswith(("sig", "signature", "token"))
            if value in known or (
                (is_literal or is_flag) and is_secret("secret" if is_signature else name, value)
            ):
                yield start, start + len(value)
