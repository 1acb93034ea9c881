"""Decide what is a secret, and find where one stands in a text or a value.

A value is judged with its name: the surer the name, the less the value must look like a
credential. Only a token of a well-known shape, and a URL's password, need no name.
"""

import enum
import functools
import json
import os
import re
import string
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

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

_DATABASE_PASSWORD = re.compile(r"://[^:/]*:(.+)@|[?&](?:ssl)?password=([^&]+)")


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
    return (0, len(value)) in token_spans(value) or bool(_PRIVATE_KEY.match(value))


def names_a_secret(text: str) -> bool:
    """Whether a text has a name that is meant for a secret, with or without its value."""
    names = (named["name"] for named in _names_in(text))
    return any(_kind_of(name) >= _Name.LIKELY for name in names if name not in ("token", "pass"))


def is_credential_file(relative_path: str, head: bytes) -> bool:
    """Whether a file exists to hold credentials, by its path and its first bytes."""
    is_named = _CREDENTIAL_FILE.search(relative_path) and not _TEMPLATE_FILE.search(relative_path)
    is_bare = _IN_SECRETS_FOLDER.search(relative_path) and _ONE_VALUE.fullmatch(head)
    return bool(is_named or is_bare or _CREDENTIAL_HEAD.match(head))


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


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each scalar in a nested value, with its name."""
    if isinstance(value, Mapping):
        for _, own, item in named_entries(value, name):
            yield from named_leaves(item, own)
    elif isinstance(value, list | tuple):
        for own, item in named_items(value, name):
            yield from named_leaves(item, own)
    else:
        yield name, value


def setting_spans(text: str, known: Collection[str]) -> list[tuple[int, int]]:
    """Locate the secret settings among JSON data, passing over words with their meanings."""

    def is_setting(name: str, value: str) -> bool:
        if name == "token" or _kind_of(name) < _Name.LIKELY or not is_secret(name, value):
            return False
        return value in known or not (" " in value or _VOCABULARY.fullmatch(value))

    return [m.span(2) for m in _JSON_PAIR.finditer(text) if is_setting(*m.groups())]


def secrets_in_data(text: str) -> set[str]:
    """The secrets that a column, a section or a neighbour names in JSON, such as a table's."""
    if not names_a_secret(text) and '"key"' not in text:
        return set()
    match data := json.loads(text):
        case {"columns": [*columns], "rows": [*rows]}:
            named = (zip(map(str, columns), row, strict=False) for row in rows if type(row) is list)
            data = [data, *map(dict, named)]
    texts = ((name, leaf) for name, leaf in named_leaves(data, "") if type(leaf) is str)
    return {
        leaf for name, leaf in texts if name.split(".")[-1] != "token" and _goes_with(name, leaf)
    }


def named_entries(entries: Mapping[Any, Any], name: str) -> Iterator[tuple[Any, str, Any]]:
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


def named_items(items: Sequence[Any], name: str) -> Iterator[tuple[str, Any]]:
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


def secret_start(name: str, value: Any) -> int | None:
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


def database_secrets(url: str) -> list[str]:
    """Return a database URL's password, quoted and not, and the URL, which hides a short one."""
    written = [found[1] or found[2] for found in _DATABASE_PASSWORD.finditer(url)]
    return [url, *written, *map(urllib.parse.unquote, written)] if written else []


@functools.lru_cache(maxsize=1024)
def spellings(secret: str) -> set[str]:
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


def secret_spans(text: str, known: Collection[str] = ()) -> list[tuple[int, int]]:
    """Locate each secret that a text gives away, by its shape or by its name."""
    has_name = _SIGN_OF_A_NAME.search(text.lower())
    return [*token_spans(text), *_named(text, known)] if has_name else token_spans(text)


def token_spans(text: str) -> list[tuple[int, int]]:
    """Locate the secrets that their shape gives away: tokens, private keys and URLs' logins."""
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
    """The spans of literals after a secret's name, as in `password: x` or `--password x`."""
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
