"""Keep the files of the code that hold secrets out of snapshots, and lend them to running trials.

A credential file is left out, and any other text is stored masked. The snapshot names both kinds
in its `MANIFEST`, and their originals are among the experiment's `Secrets`.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import msgspec

from undeterred.errors import InvalidExperimentException
from undeterred.storage import files, snapshot
from undeterred.system.disk import ScratchFolder
from undeterred.system.home import Home
from undeterred.system.masking import MASK, Masker, secrets_in, secrets_in_text
from undeterred.system.secret_detection import is_credential_file
from undeterred.system.secrets import Secrets

logger = logging.getLogger(__name__)

# It maps each private file's path to the mode that its original gets in a working folder.
MANIFEST = ".undeterred-private.json"
FOLDER_VARIABLE = "UNDETERRED_PRIVATE_FILES"
# Weights and media, and vocabularies, which would stop fitting their model if a word were masked.
NEVER_SEARCHED = re.compile(
    r"""( \.(pth?|ckpt|bin|safetensors|distcp|np[yz]|h5|keras|onnx|pb|index|data-\d+-of-\d+|model)
        | \.(png|jpe?g|gif|webp|wav|mp[34]|flac|parquet|arrow|zip|gz|zst)
        | (^|/)(vocab\.\w+|merges\.txt|tokenizer\.json) )$""",
    re.VERBOSE | re.IGNORECASE,
)

_HEAD_BYTES = 1024
_CONFIGS = (".yaml", ".yml", ".json")
_CODE = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".ini", ".cfg")
# Looking for new secrets is slow. Past this much of other text, only known ones are looked for.
_SEARCHED_BYTES = 2**22
_PARSED_BYTES = 2**16
# Data may have thousands of values that pass for secrets. Its files are then left out whole.
_MOST_SECRETS = 200
# How credential files give a secret without a setting's name: alone, as .netrc and as .pgpass do.
_UNNAMED = re.compile(
    r"""\A\s*([\w.+/-]+(?::[\w.+/-]+)?=*)\s*\Z
    | (?<!\S)password\s+(?![=:])"?([^\s"]+)
    | ^[^\s:\#]+:(?:\d+|\*):[^\s:]+:[^\s:]+:([^\r\n]+)""",
    re.VERBOSE | re.MULTILINE,
)
_EXPERIMENT_CONFIG = re.compile(rb"""(^|[{,\xbf]) {,8}\t?["']?searcher["']? ?:""", re.MULTILINE)

_lent: list[ScratchFolder] = []


def withhold(listing: snapshot.Listing, known: Iterable[str] = ()) -> Secrets:
    """Take the secrets out of a listing, and return the files that held them.

    What is a secret in one file, in the environment or among the `known` is masked in every file.
    """
    listing.sources.pop(MANIFEST, None)
    paths = dict(listing.sources)
    contents = {n: snapshot.content_of(p) for n, p in paths.items() if not n.endswith("/")}
    left_out = {
        name
        for name, path in paths.items()
        for spelling in (name, str(path.resolve()))
        if is_credential_file(spelling, contents.get(name, b"")[:_HEAD_BYTES])
    }
    searched = _searched(contents, first=left_out)
    texts: set[str] = set()
    for name, text in searched.items():
        found = _secrets_of(name, text, is_credential=name in left_out)
        if len(texts) + len(found) <= _MOST_SECRETS:
            texts |= found
        elif found and not name.endswith(_CODE):
            left_out.add(name)
    candidates = {*texts, *known, *secrets_in(dict(os.environ))}
    masker = Masker(known=candidates)
    # A password that is an ordinary word is masked only where it is named as one.
    distinctive = {_bytes(text): text for text in candidates if masker.text(text) != text}

    for name in contents.keys() - left_out:
        content = contents[name]
        if name in searched:
            shown = _bytes(masked(name, searched[name], masker))
        else:
            shown = content
            for secret in sorted(distinctive, key=len, reverse=True):
                shown = shown.replace(secret, MASK.encode())
        if shown != content and b"\0" in content:  # Masking would only damage a binary file.
            left_out.add(name)
        elif shown != content:
            listing.replaced[name] = shown
    for name in left_out:
        del listing.sources[name]
    originals = {n: c for n, c in contents.items() if n in left_out or n in listing.replaced}
    if originals:
        modes = {name: "700" if os.access(paths[name], os.X_OK) else "600" for name in originals}
        listing.replaced[MANIFEST] = json.dumps(modes, indent=2).encode()
    # The shell that resumes a trial may lack the variable which showed one of these to be a secret.
    texts |= {t for raw, t in distinctive.items() if any(raw in c for c in originals.values())}
    return Secrets(files=originals, texts=_as_printed(texts))


def masked(name: str, text: str, masker: Masker) -> str:
    """Return a file's text with its secrets masked, and still valid if it is YAML or JSON."""
    shown = masker.text(text)
    if shown == text or not name.endswith(_CONFIGS):
        return shown
    from ruamel import yaml  # Every trial and script imports this module, and few need it.

    # A value that begins with a star needs quotes. Letters in its place show where it ends.
    pieces, done = [], 0
    with contextlib.suppress(yaml.error.YAMLError):
        for token in yaml.YAML(pure=True).scan(shown.replace(MASK, "x" * len(MASK))):
            start, end = token.start_mark.index, token.end_mark.index
            if isinstance(token, yaml.ScalarToken) and shown.startswith(MASK, start):
                pieces += [shown[done:start], json.dumps(shown[start:end])]
                done = end
    return "".join([*pieces, shown[done:]])


def completed(home: Home, code: str, secrets: Secrets) -> Secrets:
    """Return secrets that have the original of each of a snapshot's private files, or raise.

    Those that they lack, as after an import, are read from the folder that the user names.
    """
    names = _parsed(dict(snapshot.read(home, code, MANIFEST.__eq__)).get(MANIFEST, b""))
    if not (lacking := names.keys() - secrets.files.keys()):
        return secrets
    stored = dict(snapshot.read(home, code, lacking.__contains__))
    found = _found_in(os.environ.get(FOLDER_VARIABLE), lacking, stored)
    # Trials are given their config, so its file can simply be absent from their folder.
    unneeded = {name for name, text in stored.items() if _is_experiment_config(name, text)}
    if lacking := lacking - found.keys() - unneeded:
        raise InvalidExperimentException(
            f"The code needs {', '.join(sorted(lacking))}, which held secrets. This store has no "
            f"original that you may read, as after an import. Set {FOLDER_VARIABLE} to a folder "
            "that has them, unchanged but for the secrets, or submit the true code again."
        )
    texts = {
        s
        for name, given in found.items()
        for s in _secrets_of(name, _text(given), is_credential=name not in stored)
    }
    return msgspec.structs.replace(
        secrets, files=secrets.files | found, texts=secrets.texts | _as_printed(texts)
    )


def put_back(folder: Path, originals: Mapping[str, bytes]) -> None:
    """Put the true files into an unpacked snapshot. One that a trial has changed there stays."""
    take_away(folder)
    _write(folder, originals)


def _write(folder: Path, originals: Mapping[str, bytes]) -> None:
    for name, mode in _manifest(folder).items():
        if name in originals and not os.path.lexists(path := folder / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o700 if mode == "700" else 0o600, exist_ok=False)
            try:
                path.write_bytes(originals[name])
            finally:
                os.utime(path, (0, 0))  # As a snapshot's files are, until they are changed.


def take_away(folder: Path) -> None:
    """Remove the private files from an unpacked snapshot. A changed one is only kept private."""
    for path in (folder / name for name in _manifest(folder)):
        with contextlib.suppress(OSError):
            for bytecode in path.parent.glob("__pycache__/*.pyc"):
                bytecode.unlink()
            if (status := path.lstat()).st_mtime == 0:
                path.unlink()
            elif not path.is_symlink():
                path.chmod(status.st_mode & 0o700)


def lock_away(folder: Path, secrets: Collection[str]) -> None:
    """Make the credential files that a trial wrote private, and remove those with these secrets."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                is_named = is_credential_file(str(path.relative_to(folder)), b"")
                if is_named and stat.S_ISREG(mode := path.lstat().st_mode):
                    path.chmod(mode & 0o700)
                    if any(map(path.read_text(errors="replace").__contains__, secrets)):
                        path.unlink()


def is_private_in(root: Path) -> Callable[[str], bool]:
    """Return a test of whether a file in a trial's own folder must never leave it."""
    listed = _manifest(root)

    def is_private(name: str) -> bool:
        if name in listed or name.endswith(".pyc"):
            return True
        if NEVER_SEARCHED.search(name):  # There may be thousands, and a page lists them all.
            return is_credential_file(name, b"")
        return holds_credentials(root / name, name)

    return is_private


def stays_behind(path: Path) -> bool:
    """Whether to leave a file out of a folder that a script stores. If so, say so."""
    if not path.is_file():
        return False
    real = path.resolve()
    above = () if real.stat().st_mode & 0o077 else real.parents  # Only its owner reads an original.
    is_original = any(str(real.relative_to(folder)) in _manifest(folder) for folder in above)
    if is_private := is_original or holds_credentials(path, str(path)):
        logger.warning("%s holds secrets, so it is left out of what is stored.", path)
    return is_private


def holds_credentials(path: Path, name: str) -> bool:
    """Whether a file on disk is a credential file, by `name`, by a link's target or by content."""
    head = b""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
    return is_credential_file(name, head) or is_credential_file(os.path.realpath(path), b"")


def masked_in(folder: Path) -> list[str]:
    """Return the files of an unpacked snapshot that are still masked, but for its own config."""
    stored = {n: (folder / n).read_bytes() for n in _manifest(folder) if (folder / n).is_file()}
    return [n for n, c in stored.items() if MASK.encode() in c and not _is_experiment_config(n, c)]


def runnable(code: Path, originals: Mapping[str, bytes], origin: str | None) -> Path:
    """Return a checkpoint's code, or a private copy of it with the true files that can be had.

    A plain script's are not stored, and are looked for in its `origin`. The copy lasts as long as
    this process, since the code may read its files at any time.
    """
    stored = {n: (code / n).read_bytes() for n in masked_in(code)}
    found = _found_in(os.environ.get(FOLDER_VARIABLE) or origin, stored.keys() - originals, stored)
    if found:
        logger.warning("The secrets in %s are read from your own copy.", ", ".join(found))
    found |= {name: originals[name] for name in _manifest(code) if name in originals}
    if names := [name for name in stored if name not in found]:
        logger.warning(
            "In this checkpoint's %s, %s stands for a secret. To load the true code, set %s to a "
            "folder that has it.",
            *(", ".join(names), MASK, FOLDER_VARIABLE),
        )
    if not found:
        return code
    _lent.append(scratch := ScratchFolder("undeterred-code-"))
    shutil.copytree(code, copy := scratch.path / code.name)
    for name in found:
        (copy / name).unlink(missing_ok=True)
    _write(copy, found)
    return copy


def _found_in(
    folder: str | None, names: Iterable[str], stored: Mapping[str, bytes]
) -> dict[str, bytes]:
    """The originals that a folder has. A file that is `stored` masked must be the same one."""
    found = {}
    for name in sorted(names) if folder else ():
        with contextlib.suppress(OSError):
            given = Path(folder or "", name).expanduser().read_bytes()
            shown = stored.get(name)
            if shown is None or (given != shown and is_original_of(shown, given)):
                found[name] = given
    return found


def _searched(contents: Mapping[str, bytes], first: set[str]) -> dict[str, str]:
    """The text in which to look for new secrets: all code, and the smallest of the other files."""
    text = [name for name, content in contents.items() if b"\0" not in content]
    code = [n for n in text if n in first] + [n for n in text if n.endswith(_CODE)]
    others = sorted((len(contents[name]), name) for name in {*text} - {*code})
    totals = itertools.accumulate(size for size, _ in others)
    small = (n for (_, n), total in zip(others, totals, strict=True) if total <= _SEARCHED_BYTES)
    return {name: _text(contents[name]) for name in (*code, *small)}


def _secrets_of(name: str, text: str, *, is_credential: bool) -> set[str]:
    if is_credential:
        return secrets_in_text(text) | {"".join(found) for found in _UNNAMED.findall(text)}
    if name.endswith(".ipynb"):  # Its lines of code are JSON's strings.
        text = text.replace('\\"', '"').replace('\\n"', "\n").replace('  "', "\n")
    is_config = len(text) < _PARSED_BYTES and _is_experiment_config(name, _bytes(text))
    return secrets_in_text(text) | (_secrets_of_config(text) if is_config else set())


def _secrets_of_config(text: str) -> set[str]:
    """An experiment's secrets, also as its file spells them, which may be escaped or folded."""
    from ruamel import yaml

    from undeterred.config import secrets_of

    reader = functools.partial(yaml.YAML, typ="safe", pure=True)
    try:
        config = reader().load(text)
        scalars = [t for t in reader().scan(text) if isinstance(t, yaml.ScalarToken)]
        found = secrets_of(config) if isinstance(config, dict) else set()
    except (yaml.error.YAMLError, ValueError, TypeError, RecursionError):
        return set()
    spelt = ((text[t.start_mark.index : t.end_mark.index], t.value) for t in scalars)
    return found | {
        raw.strip().strip("\"'")
        for raw, value in spelt
        if any(secret in value and secret not in raw for secret in found)
    }


def is_original_of(stored: bytes, given: bytes) -> bool:
    """Whether a file is the stored one, but for the lines in which that is masked."""
    ours, theirs = stored.splitlines(), given.splitlines()
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a == b or MASK.encode() in a for a, b in pairs)


def _is_experiment_config(name: str, content: bytes) -> bool:
    return name.endswith(_CONFIGS) and bool(_EXPERIMENT_CONFIG.search(content))


def _manifest(folder: Path) -> dict[str, str]:
    try:
        return _parsed((folder / MANIFEST).read_bytes())
    except OSError:
        return {}


def _parsed(manifest: bytes) -> dict[str, str]:
    try:
        return {n: mode for n, mode in dict(json.loads(manifest)).items() if files.is_inside(n)}
    except (ValueError, TypeError):
        return {}


def _as_printed(texts: set[str]) -> frozenset[str]:
    """Bytes that are not UTF-8 are replaced, as they are in a trial's output."""
    return frozenset(_bytes(text).decode(errors="replace") for text in texts)


def _text(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
