"""Decide what is a secret, and hide it.

A value is judged with its name: the surer the name, the less the value must look like a
credential. Only a token of a well-known shape, and a URL's password, need no name.
"""

import enum
import functools
import json
import os
import posix
import re
import string
import sys
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "********"

# Each costs every later line a search, and a script may print a new signed URL on each line.
# A secret past these limits is still hidden wherever its name or its shape gives it away.
_MOST_LEARNT_FROM_TEXT, _MOST_LEARNT_FROM_VALUES = 100, 1000

# Names, as lower-case words joined by `_`.

_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z])")
_GRANT = "api|access|secret|private|auth|oauth|account|license|subscription|signing|encryption"
_ISSUER = (
    "hf|hub|hugging_?face|wandb|comet|neptune|mlflow|clearml|kaggle|openai|anthropic|gemini|cohere"
    "|github|gh|gitlab|slack|telegram|discord|aws|azure|sas|bot|refresh|bearer"
)
_SERVER = "db|database|mysql|pg|redis|smtp|mail|email|ftp|ssh|proxy|admin|user"
_PASSWORD_NAME = re.compile(rf"(password|passwd|passphrase|(^|_)pwd|(^|_)({_SERVER})_?(pass|pw))$")
_SURE_WORDS = (
    "password|passwd|passphrase|secret|credential|connection_string|authorization|apikey"
    rf"|(^|_)(({_GRANT})_?(key(_id)?|token)|({_ISSUER})_?(token|pat))"
)
_SURE_NAME = re.compile(rf"({_SURE_WORDS})s?$")
_LIKELY_NAME = re.compile(
    rf"(^|_)({_ISSUER}|app)_?key$|^(pass|pw)$|(^|_)(auth|cookie|creds|passcode)$"
    r"|(^|_)(app|session)_token$|^(secrets|api_keys)_(?!file|path|dir)"
)
_POSSIBLE_NAME = re.compile(
    rf"({_SURE_WORDS})s?[_\d]|(^|_)(key|pass|pat|sig|signature)$|token$|webhook(?!_id)"
)
_ORDINARY_NAME = re.compile(
    r"""^(num|n|max|min)_ | (^|_)(
        ( pad | padding | bos | eos | sos | eot | unk | sep | cls | mask | blank | start | end
        | stop | special | image | placeholder | initializer | modifier | trigger | class | instance
        | pool | pooling | next | first | last | per | page | continuation | resume )_token
        | ( sort | cache | hash | primary | foreign | partition | group | shard | dedup | object
        | s3 | run | experiment | model | dataset | checkpoint | idempotency | public | rng
        | metric | monitor | loss | label | input | output | target | feature | dict | column
        | text | image | obs | split | state | ckpt | score | acc | tag | config | job
        | sent | sentence | question | answer | prompt | subject )_key
        | (model|data|dataset|config|code|git|tokenizer)_(sig|signature)
    )$""",
    re.VERBOSE,
)

# Values.

_SCHEME = r"(?:(?i:bearer|basic|token)[ ]+)"
# What stands in a secret's place: a switch, a placeholder, a template, a variable's name, a file.
_STAND_IN = re.compile(
    rf"""{_SCHEME}?(
        (?i: true | false | yes | no | on | off | none | null | nil | auto | default | empty | unset
           | required | optional | oauth2 | dummy | todo | your[-_ ].* | (\w+[-_])?x{{3,}}
           | set | found | missing | not[-_ ](set|found|needed) | anon(ymous)? | env | random )
        | \W* | -?(\d{{1,3}} | \d{{1,5}}\.\d+)(e[-+]\d+|%)?
        | .*\*{{3}}.* | .*(\.\.\.|…) | <.*> | \[[A-Z_]+\]
        | %(\(\w+\))?s | \$[A-Z_][A-Z_\d]* | \$[a-z_]+ | \$\(.* | \$?\{{[^"]*\}}
        | (?i:({_GRANT}|{_ISSUER})_)+(KEY|TOKEN)
        | (~|\.\.?)/\S* | (/[a-z\d_.-]+){{2,}}/?
        | \S*\.(jsonl?|pem|key|txt|ya?ml|toml|ini|cfg|env|pt|np[yz]|[ct]sv|png|jpe?g|wav)
    )""",
    re.VERBOSE,
)
_WORD = r"(?:[A-Z]?[a-z]{1,12}|[A-Z]{1,12})"
# Ordinary text may hold these by chance.
_WORD_OR_NUMBER = re.compile(
    r".{,5}|(?!.+(?i:secret|passw))(?:[A-Za-z][a-z]{,9}|[A-Z]{,10}|[\d.]{,9})"
)
# What a tokenizer or a setting may call a token: a marker, a few words, or a quantity.
_VOCABULARY = re.compile(
    rf""".{{,5}} | [\s<\[#_].* | .*[^ -~].* | -?[\d.]+(e-?\d+)?[a-z%/]{{,8}} | [\d,:/-]{{,10}}
    | (?!.*(?i:secret|passw)) (
        {_WORD}([ ']{_WORD}){{,2}} | {_WORD}\d?([_./]({_WORD}\d?|\d{{1,3}})){{1,7}}
    )\W*""",
    re.VERBOSE | re.DOTALL,
)
# Longer words and compounds. People choose such passwords, but no service issues such a token.
_COMPOUND = re.compile(
    r"(?!.*(token|key|secret|passw))"
    r"([a-z]{1,12}-((of|to|per|the|and|in)-)*[a-z]{1,12}|[a-z]{5,16}(tion|ment|ness|ity|ing|ly)s?)"
)
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
_LONG_RUN = re.compile(r"[A-Za-z\d]{12,}")
# One setting alone, as in an environment, a command line or a list of overrides.
_ASSIGNMENT = re.compile(r"(?:--[\w-]+=(?=[\w.+-]+=[^=]))?([\w.+-]+)=(?!.*\s[\w.-]+=)(.+)")

# Shapes. In each pattern, the last group that matched is the secret.

_TOKEN = re.compile(
    r"""\b(?: (?:Bearer|wandb[ ]login(?:[ ]--\w+)?)[ ]+([\w.~+/-]{12,}=*)
        | ( (?:hf|api_org|gh[pousr]|gsk|r8(?=\w{32})|npm|[sr]k_live|[sr]k_test)_[A-Za-z\d]{16,}
        | (?:sk-|github_pat_|glpat-|xox[a-z]-|xapp-|xai-(?=\w{32})|pypi-AgE|wandb_v1_|ya29\.)
          [\w-]{16,} ))""",
    re.VERBOSE | re.ASCII,
)
# These are exact enough that what they hold need not look random.
_EXACT_TOKEN = re.compile(
    r"""\b(?:
        ( A[KS]IA[A-Z\d]{16}\b | hf_[A-Za-z]{30,}\b | gh[pousr]_[A-Za-z\d]{30,} | AIza[\w-]{35}
        | sk-(?:proj-|ant-api\d+-)?[A-Za-z\d]{32}[\w-]* | github_pat_\w{22,} | glpat-[\w-]{20,}
        | xox[a-z]-\d[\w-]{10,} | (?<!-)eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+ )
        | (?: hooks\.slack\.com/\w+/ | discord(?:app)?\.com/api/webhooks/ | api\.telegram\.org/bot
        | webhook\.office\.com/ )([\w/:@-]{12,})
    )""",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----((?:[^-_(]|-(?!--))*)")
_KEY_LINE = re.compile(r"\\[nr]|^\+|([A-Za-z\d+/]{16,}=*)", re.MULTILINE)
# With a password, or a user name long enough to be a token. Templates such as `{password}` stay.
_URL_LOGIN = re.compile(
    r"""://(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)(?<!oci://)(?<!hf://)(
        [^/\s:@{<]* :(?!\d+[/?]) [^\s{<$"'][^\s"'/]* (?:/[^\s"'@:]*)? | (?=[\w-]*\d)[\w%.~-]{16,}
    )@(?!sha256:)""",
    re.VERBOSE,
)

# Literals in code, configs and logs.

_COLOUR = re.compile(r"\x1b\[[\d;:]*m")
# Most text has none of these, in lower case, and is spared the slower patterns.
_SIGN_OF_A_TOKEN = re.compile(
    r"bearer |hf_|api_org_|gh[pousr]_|gsk_|r8_|npm_|k_live_|k_test_|sk-|github_pat_|glpat-|xox"
    r"|xapp-|xai-|pypi-|wandb[_ ]|ya29|akia|asia|aiza|eyj|hook|telegram"
)
_SIGN_OF_A_NAME = re.compile(
    r"token(?!iz|s[ /])|key|pass|pw|secret|cred|auth|sig|pat(?![a-z])|hook|cookie|connection"
)
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_.-"
_NAME = re.compile(
    r"""(?P<name>[\w.-]{2,100})(?:
        (?:\\?["']\]?)?[ \t]*(?::[ ]*(?:[\w.]+\[str\]|Final|str(?:[ ]\|[ ]None)?)[ ]*)?
        (?P<sign>=(?!=)|:(?![:/=]))
        | (?P<comma>["'],)(?:[^()]{,200}?\bdefault[ ]?(?P<default>=))?
        | [ ]*\|
    )?[ \t]*""",
    re.VERBOSE,
)
# What code puts before a literal: a user's name, a bracket, a field, or a variable to try first.
_WRAPPING = re.compile(
    r"""(?<=auth=)[\w.]*\([^,()]{1,100},\s* | [(\[]\s* | ""(?=")
    | (?:\w+\.)?(?:[Ff]ield|Option|SecretStr)\(\s*(?:default=)?(?!["']-)
    | os\.(?:getenv|environ\.get)\(["']\w+["'](?:,|\)[ ]or)\s*""",
    re.VERBOSE,
)
# The next word after a name, as in a table, a pair or a sentence.
_NEARBY = re.compile(
    r"""(?!,\s)(?:[^\w\n)\]\#+]|\n(?=[ \t])|\b(?:is|or|value|str)\b){1,100}
    (\w[\w.~+/-]*=*)(?![\w.~+/=:(-]|["']:)""",
    re.VERBOSE,
)
_JSON_PAIR = re.compile(r'"([\w.-]{2,100})": ?"((?:[^"\\]|\\.)+)"')
# What may be the first part of a name, as in `API key: x`, `{'wandb': {'key': 'x'}}` and YAML.
_WORD_BEFORE = re.compile(r"\b(\w+)[ ]\Z")
_OPEN_DICT = re.compile(r"""\b(\w+)["']?\s?[:=]\s?\{[^{}]*\Z""")
_HEADING = re.compile(r"^([-+ ]*)(\w+):[ \r]*$", re.MULTILINE)
_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_LOOKUP = ("getenv(", "putenv(", ".get(", "setdefault(", "DEFINE_string(")
# A quote that a comma or a `+` follows is one that closes, as in `print("password:", password)`.
_QUOTED = re.compile(
    r"""(?:[rbu]|f(?!.[^"']*\{))?(\\?["'])(?![\s,)]|\+[\w.()]+\+|\.format)((?:(?!\1)(?:[^\\\n]|\\.))+)\1"""
)
_BARE = re.compile(rf"""{_SCHEME}?[^\s"'`,;()\[\]{{}}\\|&]+([(\[{{])?""")
_LINE_START = re.compile(r"(^|\n)\ufeff?[-+ \t#]*(export |ENV )?\Z")
_REST_OF_LINE = re.compile(r"(\S*[^\s,])[ \t]*(\r?$|[ \t]#)", re.MULTILINE)
_INI_START = re.compile(r"\ufeff?(\s|[#;].*\n)*\[[\w .-]+\]\r?\n")
_TYPE_OR_CODE = re.compile(
    r"str(ing)?|bytes|int|bool|dict|list|([A-Z][a-z]+)+|[\w.]+[(\[](.*[)\]])?|[a-z_]+(\.[a-z_]+)+"
    r"|\w+\.\w*(Tensor|Array)"
)
_EXPRESSION = re.compile(r"-?\w+(([.+*/]|\*\*|//)\w+)*\.?")
_NAMES_A_FLAG = re.compile(r"[A-Z_]+(KEY|TOKEN|WORD|SECRET)|option|flag|argument|is|to|or|and|-.*")

_CREDENTIAL_FILE = re.compile(
    r"""(^|/)(
        (\.ssh|\.gnupg|\.aws|\.azure|\.kube|\.kaggle|\.secrets|\.config/(gcloud|gh|rclone))/.*
        | \.env([._-][^/]*)? | [^/]+\.env | \.envrc | [._]netrc | \.pgpass | \.pypirc | \.npmrc
        | \.git-credentials | \.s3cfg | \.boto | \.my\.cnf | \.htpasswd | \.vault-token
        | \.docker/config\.json | \.?huggingface/(stored_)?tokens? | \.?(kaggle\.json|rclone\.conf)
        | \.?clearml\.conf | \.comet\.config | \.databrickscfg | id_(rsa|dsa|ecdsa|ed25519)
        | \.?(secrets?|credentials?|creds|client_secret[^/]*)(\.(json|ya?ml|toml|ini|cfg|txt))?
        | \.?((hf|wandb|openai|github|api|access|auth)[-_]?)+(token|key)s?(\.txt)? | \.token
        | ([^/]*[-_])?(password|secret)\.txt | (secrets|credentials)/[^/]+\.(txt|key|json|pem)
        | [^/]+\.(p12|pfx|jks|ppk|keytab)
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
# As Docker Compose has them: a file for each, with nothing else in it.
_IN_SECRETS_FOLDER = re.compile(r"(^|/)(secrets|credentials)/[^/.]+$")
_ONE_VALUE = re.compile(rb"[!-~]{8,}\s*")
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


class _Name(enum.IntEnum):
    """How surely a name is that of a secret."""

    ORDINARY = enum.auto()
    POSSIBLE = enum.auto()  # Such as `sig` or `foo_key`: a secret if its value looks random.
    LIKELY = enum.auto()  # Such as `token`: a secret unless its value is a word or a marker.
    SURE = enum.auto()  # Such as `password`: a secret unless its value only stands in for one.


def is_secret(name: str, value: str) -> bool:
    """Whether a value is a credential as a whole: `hf_token="abc"` is, `pool_token="cls"` not."""
    kind, may_be_text, name = _kind_of(name), name.endswith("oken"), name.lower()
    if "_" in value and name.rpartition(".")[2] == value.lower():  # `API_KEY = "api_key"`.
        return False
    if kind is not _Name.ORDINARY and not _STAND_IN.fullmatch(value) and not _is_a_path(value):
        if kind is _Name.SURE or ("webhook" in name and value.startswith("http")):
            return True
        is_likely = kind is _Name.LIKELY or (name.endswith("token") and len(value) >= 12)
        is_word = _VOCABULARY.fullmatch(value) or (may_be_text and _COMPOUND.fullmatch(value))
        if is_likely and not is_word:
            return True
        if "://" not in value and not value.startswith("ssh-") and _looks_random(value):
            return True
    return (0, len(value)) in _shaped(value) or bool(_PRIVATE_KEY.match(value))


def secrets_in(value: Any, name: str = "") -> set[str]:
    """The secret texts anywhere in a structure of JSON's types."""
    found = set()
    for own, leaf in _leaves(value, name):
        if (start := _secret_start(own, leaf)) is not None:
            found.add(str(leaf)[start:])
        elif isinstance(leaf, str):
            found |= secrets_in_text(leaf)
    return found


def secrets_in_text(text: str) -> set[str]:
    """The secrets that code, a config, a diff or a log spells out, each as it is written there."""
    return {secret for start, end in _places(text) if MASK not in (secret := text[start:end])}


def names_a_secret(text: str) -> bool:
    """Whether a text has a name that is meant for a secret, with or without its value."""
    names = (named["name"] for named in _names_in(text))
    return any(_kind_of(name) >= _Name.LIKELY for name in names if name not in ("token", "pass"))


def is_credential_file(relative_path: str, head: bytes) -> bool:
    """Whether a file exists to hold credentials, by its path and its first bytes."""
    is_named = _CREDENTIAL_FILE.search(relative_path) and not _TEMPLATE_FILE.search(relative_path)
    is_bare = _IN_SECRETS_FOLDER.search(relative_path) and _ONE_VALUE.fullmatch(head)
    return bool(is_named or is_bare or _CREDENTIAL_HEAD.match(head))


def remember(secrets: Iterable[str]) -> None:
    """Have every default masker of this process hide these from now on."""
    global _remembered
    if new := set(secrets) - _remembered:
        _remembered |= new


def remembered() -> frozenset[str]:
    """What the default maskers know. It stays the same object until they learn more."""
    return _remembered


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
        """Hide these too from now on."""
        if self._is_default:
            remember(secrets)
        elif new := set(secrets) - self._learnt:
            self._learnt |= new

    def text(self, text: str) -> str:
        # A highlighter may colour a secret in parts. Text that holds none keeps its colours.
        bare = _COLOUR.sub("", text) if "\x1b" in text else text
        self._refresh()
        if places := _places(bare, self._known):
            self._learn({bare[start:end] for start, end in places}, _MOST_LEARNT_FROM_TEXT)
        masked = self._blanked(bare, places)
        return text if masked == bare else masked

    def lines(self, lines: list[str]) -> list[str]:
        """Lines that were printed together, so a private key's are seen to follow its header."""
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
        """Masked JSON that may be data, in which `token` and `secret` are words like any other."""
        self._refresh()
        text = encoded.decode()
        places = [m.span(2) for m in _JSON_PAIR.finditer(text) if self._is_setting(*m.groups())]
        found = _secrets_of_data(text)
        self._learn(found | {text[start:end] for start, end in places}, _MOST_LEARNT_FROM_TEXT)
        if not found and self._blanked(text, [*places, *_shaped(text)]) == text:
            return encoded
        named = {start for start, _ in places}

        def masked(literal: re.Match[str]) -> str:
            given = json.loads(literal[0])
            is_named = literal.start() + 1 in named or given in found
            shown = MASK if is_named else self._blanked(given, _shaped(given))
            return literal[0] if shown == given else json.dumps(shown)

        return _JSON_STRING.sub(masked, text).encode()

    def _is_setting(self, name: str, value: str) -> bool:
        """Whether a pair among data is a secret setting, and not a word with its meaning."""
        if name == "token" or _kind_of(name) < _Name.LIKELY or not is_secret(name, value):
            return False
        return value in self._known or not (" " in value or _VOCABULARY.fullmatch(value))

    def _learn(self, found: set[str], limit: int) -> None:
        learnt = _remembered if self._is_default else self._learnt
        new = sorted(secret for secret in found - learnt if MASK not in secret)
        self.add(new[: max(0, limit - len(learnt))])
        self._refresh()

    def _masked(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: self._masked(item, own) for key, own, item in _named_entries(value, name)}
        if isinstance(value, list | tuple):
            return [self._masked(item, own) for own, item in _named_items(value, name)]
        if (start := _secret_start(name, value)) is not None:
            return str(value)[:start] + MASK
        return self.text(value) if isinstance(value, str) else value

    def _refresh(self) -> None:
        """Take up changes of the environment, and the secrets that have been added."""
        if self._variables != self._seen:
            seen = dict(self._variables)
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in seen.items()}
            self.add(secrets_in(variables) | secrets_in(sys.argv))
            self.add(_of_database(variables.get("UNDETERRED_DATABASE", "").strip()))
            self._seen = seen
        sources = self._learnt, _remembered if self._variables is posix.environ else self._given
        if sources != self._sources:
            known = self._given.union(*sources)
            spellings = {spelling for secret in known for spelling in _spellings(secret)}
            self._known, self._spellings, self._sources = known, spellings, sources

    def _blanked(self, text: str, places: list[tuple[int, int]]) -> str:
        """The text with a mask at these places and over each known secret. They may overlap."""
        for spelling in self._spellings:
            if spelling in text:
                places = places + [m.span() for m in re.finditer(re.escape(spelling), text)]
        if not places:
            return text
        pieces, done = [], 0
        for start, end in sorted(places):
            if start >= done:
                pieces += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*pieces, text[done:]])


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> _Name:
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    if name == "PWD" or not _SIGN_OF_A_NAME.search(words) or _ORDINARY_NAME.search(words):
        return _Name.ORDINARY
    if _SURE_NAME.search(words) or _PASSWORD_NAME.search(words):
        return _Name.SURE
    is_variable = name.isupper() and words.endswith(("token", "_key", "_pass", "_pat"))
    if is_variable or words == "token" or name.endswith(".token") or _LIKELY_NAME.search(words):
        return _Name.LIKELY
    return _Name.POSSIBLE if _POSSIBLE_NAME.search(words) else _Name.ORDINARY


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What a structure holds at its ends, each with its name."""
    if isinstance(value, Mapping):
        for _, own, item in _named_entries(value, name):
            yield from _leaves(item, own)
    elif isinstance(value, list | tuple):
        for own, item in _named_items(value, name):
            yield from _leaves(item, own)
    else:
        yield name, value


def _secrets_of_data(text: str) -> set[str]:
    """The secrets that a column, a section or a neighbour names in JSON, such as a table's."""
    if not names_a_secret(text) and '"key"' not in text:
        return set()
    match data := json.loads(text):
        case {"columns": [*columns], "rows": [*rows]}:
            named = (zip(map(str, columns), row, strict=False) for row in rows if type(row) is list)
            data = [data, *map(dict, named)]
    texts = ((name, leaf) for name, leaf in _leaves(data, "") if type(leaf) is str)
    return {
        leaf for name, leaf in texts if name.split(".")[-1] != "token" and _goes_with(name, leaf)
    }


def _named_entries(entries: Mapping[Any, Any], name: str) -> Iterator[tuple[Any, str, Any]]:
    """Each key and item, named with its section, which tells `wandb.key` from `sort.key`."""
    is_vocabulary = len(entries) > 2 and all(type(item) is int for item in entries.values())
    section = f"{name.rpartition('.')[2]}." if name else ""
    for key, item in entries.items():
        if key in ("val", "vals"):  # They hold a hyperparameter's own values.
            yield key, name, item
        elif key == "value" and isinstance(entries.get("name"), str):
            yield key, entries["name"], item
        else:
            yield key, "" if is_vocabulary else f"{section}{key}", item


def _named_items(items: Sequence[Any], name: str) -> Iterator[tuple[str, Any]]:
    """Each item with its name: the list's, or in a command line the flag before it."""
    for previous, item in zip((None, *items), items, strict=False):
        if not isinstance(previous, str) or "=" in previous:
            yield name, item
        elif previous.startswith("-"):
            yield name if re.match("--|-.$", str(item)) else previous, item
        else:  # A pair, or an override as yacs takes it.
            yield previous if isinstance(item, str) and _goes_with(previous, item) else name, item


def _goes_with(name: str, value: str) -> bool:
    """Whether a value is a secret by a name that may be beside it by chance, or be data."""
    if len(name) > 100 or _kind_of(name) < _Name.LIKELY or not is_secret(name, value):
        return False
    word = name.rpartition(".")[2].lower()
    if word.isalpha() and not word.endswith("key"):  # Data and prose have `password` and `secret`.
        return word != "pass" and _looks_random(value)
    is_ordinary = _EXPRESSION.fullmatch(value) or _VOCABULARY.fullmatch(value) or " " in value
    return _looks_random(value) or (not is_ordinary and any(map(str.isdigit, value)))


def _secret_start(name: str, value: Any) -> int | None:
    """Where the secret starts in a value that is one, or that is `NAME=secret`."""
    if type(value) is int and value >= 100_000:  # YAML reads a password of digits as a number.
        return 0 if _PASSWORD_NAME.search(name.lower()) else None
    if not isinstance(value, str):
        return None
    if is_secret(name, value):
        return 0
    assigned = _ASSIGNMENT.fullmatch(value)
    return assigned.start(2) if assigned and is_secret(assigned[1], assigned[2]) else None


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


@functools.lru_cache(maxsize=1024)
def _spellings(secret: str) -> set[str]:
    """The forms in which a secret gets printed, but for those that ordinary text may hold."""
    parts = {secret, re.sub(rf"^({_SCHEME}|[^:/]*:(?!/))", "", secret)}  # Without scheme or user.
    parts |= set(map(urllib.parse.unquote, parts))
    parts.update(line.strip() for line in secret.splitlines() if not line.startswith("-----"))
    if path := re.fullmatch(r"https?://[^/]+(/.{16,})", secret):  # HTTP errors name it alone.
        parts.add(path[1])
    quote = functools.partial(urllib.parse.quote, errors="replace")
    return {
        spelling
        for part in parts
        if not _WORD_OR_NUMBER.fullmatch(part) and not _STAND_IN.fullmatch(part)
        for spelling in (
            *(part, repr(part)[1:-1], json.dumps(part)[1:-1]),
            json.dumps(part, ensure_ascii=False)[1:-1],
            *(quote(part), quote(part, safe=""), quote(part, safe=" ").replace(" ", "+")),
        )
    }


def _places(text: str, known: Collection[str] = ()) -> list[tuple[int, int]]:
    """Where each secret starts and ends that the text itself shows to be one."""
    has_name = _SIGN_OF_A_NAME.search(text.lower())
    return [*_shaped(text), *_named(text, known)] if has_name else _shaped(text)


def _shaped(text: str) -> list[tuple[int, int]]:
    found: list[re.Match[str]] = []
    if _SIGN_OF_A_TOKEN.search(text.lower()):
        found += (m for m in _TOKEN.finditer(text) if _looks_random(m[1] or m[2]))
        found += _EXACT_TOKEN.finditer(text)
    if "://" in text:
        found += _URL_LOGIN.finditer(text)
    if "PRIVATE KEY" in text:
        for key in _PRIVATE_KEY.finditer(text):
            found += (m for m in _KEY_LINE.finditer(text, *key.span(1)) if m[1])
    return [m.span(m.lastindex or 0) for m in found]


def _named(text: str, known: Collection[str]) -> Iterator[tuple[int, int]]:
    """The places of literals after a secret's name, as in `password: x` or `--password x`."""
    done, is_ini = 0, bool(_INI_START.match(text))
    for named in _names_in(text):
        name, start = named["name"], named.end()
        if start < done:
            continue
        before = text[max(0, named.start() - 40) : named.start()]
        if name.isalpha() and (section := _section_at(text, named.start())):
            name = max(name, f"{section}.{name}", key=_kind_of)
        # In a dotenv, YAML or INI file, even a plain word is a literal.
        is_setting = (
            named["sign"]
            and _LINE_START.search(before)
            and (
                is_ini
                or named[0].rstrip(" ") == f"{name}:" != named[0]
                or (name.isupper() and named[0] == f"{name}=")
            )
        )
        is_given = named["sign"] or named["default"] or before[:-1].endswith(_LOOKUP)
        if name.lower() == "pass" and named[0].startswith(f"{name}: "):  # A verdict, or a phase.
            is_given = is_setting = is_setting and name.islower()
        near = _NEARBY.match(text, named.end("name"))
        wrapping = _WRAPPING.match(text, start) if named["sign"] == "=" else None
        if found := _QUOTED.match(text, wrapping.end() if wrapping else start):
            start, value = found.start(2), found[2]
        elif is_setting and (found := _REST_OF_LINE.match(text, start)):
            value = found[1]
            is_given = not _TYPE_OR_CODE.fullmatch(value)
        elif not named["comma"] and (found := _BARE.match(text, start)) and not found[1]:
            value = found[0]
            if named["sign"] and before.endswith(("?", "&")):  # A URL's parameter.
                name = "secret" if name.lower().endswith(("sig", "signature", "token")) else name
            elif _is_code(name, value, is_spaced=named[0].endswith(" = ")):
                is_given = False
        else:
            value, is_given = "", False
        if name.startswith("--") and named["sign"] != ":" and not _NAMES_A_FLAG.fullmatch(value):
            is_given = True
        if value and (value in known or (is_given and is_secret(name, value))):
            yield start, start + len(value)
        elif near and _goes_with(name, near[1]):
            yield near.span(1)
        if is_given:
            done = start + len(value)


def _section_at(text: str, start: int) -> str:
    """The word before a name, or else the name of the dict or the YAML block that it is in."""
    before = text[max(0, start - 500) : start]
    if found := _WORD_BEFORE.search(before[-40:]) or ("{" in before and _OPEN_DICT.search(before)):
        return found[1]
    indent = before.rpartition("\n")[2]
    headings = [] if indent.strip("-+ ") else _HEADING.findall(before)
    return next((name for own, name in reversed(headings) if len(own) < len(indent)), "")


def _names_in(text: str) -> Iterator[re.Match[str]]:
    """The names in a text that may be a secret's, each with the sign that follows it."""
    last = -1
    # As ASCII, so that no letter changes the length by changing its case.
    for sign in _SIGN_OF_A_NAME.finditer(text.encode("ascii", "replace").decode().lower()):
        before = text[max(0, sign.start() - 100) : sign.start()]
        start = sign.start() - len(before) + len(before.rstrip(_NAME_CHARACTERS))
        named = _NAME.match(text, start) if start > last else None
        if named and _kind_of(named["name"]) is not _Name.ORDINARY:
            yield named
        last = start


def _is_code(name: str, value: str, *, is_spaced: bool) -> bool:
    """Whether what follows a secret's name without quotes may be a variable or an expression."""
    if is_spaced and name.removeprefix("self.") in ("secret", "token"):  # Often a model's input.
        return not _looks_random(value)
    if not _EXPRESSION.fullmatch(value) or _looks_random(value):
        return False
    has_digit = len(value) >= 6 and value.isalnum() and not (value.isalpha() or value.isdigit())
    return not (has_digit and _kind_of(name) is _Name.SURE)
