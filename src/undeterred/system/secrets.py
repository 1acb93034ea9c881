"""An experiment's secrets, which are kept beside the catalog in a file that only its owner reads.

The stored config has `MASK` in place of each. The file is named by the experiment's UUID, since a
restored catalog gives out ids again.
"""

import bisect
import collections
import contextlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from undeterred.errors import ForbiddenException, StorageError
from undeterred.system import packing
from undeterred.system.disk import atomic_write, writing_to
from undeterred.system.home import Home
from undeterred.system.masking import MASK

VARIABLE = "UNDETERRED_ATTEMPT_SECRETS"
_MOST_BYTES = 128_000  # Linux refuses to start a program with a longer variable.

# One setting has these keys in some of its forms and not in others: as written, as resolved, and
# among a trial's hyperparameters.
_OPTIONAL_KEYS = frozenset({"val", "vals", "cpu", "cuda", "gpu", "rocm"})
_VARIABLES = "environment.environment_variables"
_MASKED = re.compile(rf"(?<!\*){re.escape(MASK)}(?!\*)")
_STAND_IN = "a1B2c3D4e5F6g7H8i9J0"


class Secrets(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an experiment's trials need and the rest of the store must not hold.

    Methods that take a `key` work on a config, or on the part of one that lies at that key.
    """

    # By dotted key, the true value behind each masked text that is stored under that key.
    settings: dict[str, dict[str, Any]] = {}
    # By path in the code's folder, the files that its snapshot lacks or has only in masked form.
    files: dict[str, bytes] = {}
    # The secrets within those settings and files, for a masker to look for.
    texts: frozenset[str] = frozenset()
    # Who gave them through a server. None if they came from the store's own machine.
    member: str | None = None

    def __repr__(self) -> str:
        return f"Secrets(settings={[*self.settings]}, files={[*self.files]})"

    def adding(self, config: Any, masked: Any, *, is_whole: bool = True) -> "Secrets":
        """Return these secrets and those by which a config differs from its masked copy.

        Different secrets under one key are numbered, as in `******** (2)`. A new one takes the
        place of one that a whole config no longer has, so changing a token changes nothing else.
        """
        settings = {key: dict(known) for key, known in self.settings.items()}
        found = collections.defaultdict(list)
        for (key, true), (_, shown) in zip(leaves(config), leaves(masked), strict=True):
            if isinstance(shown, str) and true != shown:  # NaN differs from itself.
                found[key].append((shown, true))
        for key, pairs in found.items():
            known = settings.setdefault(key, {})
            in_use = {true for _, true in (pairs if is_whole else [*pairs, *known.items()])}
            for shown, true in pairs:
                if true not in (held for label, held in known.items() if label != held):
                    labels = (f"{shown} ({n})" if n > 1 else shown for n in itertools.count(1))
                    known[next(one for one in labels if known.get(one) not in in_use)] = true
        return msgspec.structs.replace(self, settings=settings)

    def with_own_stars(self, config: Any, mask: Callable[[Any], Any]) -> "Secrets":
        """Return these secrets, with each text whose stars a user wrote standing for itself.

        Stars are the user's own if `mask` would have left a secret in their place as it was.
        """
        settings = {key: dict(known) for key, known in self.settings.items()}
        filled = mapped(config, lambda _, x: x.replace(MASK, _STAND_IN) if is_masked(x) else x)
        for (key, text), (_, probed) in zip(leaves(config), leaves(mask(filled)), strict=True):
            if is_masked(text) and probed.count(_STAND_IN) == text.count(MASK):
                settings.setdefault(key, {}).setdefault(text, text)
        return msgspec.structs.replace(self, settings=settings)

    def hidden(self, value: Any, key: str = "") -> Any:
        """Return a copy with masked text in place of these secrets."""
        labels = {(k, true): one for k, of in self.settings.items() for one, true in of.items()}
        return mapped(value, lambda at, leaf: labels.get((at, leaf), leaf), key)

    def revealed(self, value: Any, key: str = "") -> Any:
        """Return a copy with these secrets in place of their masked text."""
        return mapped(value, lambda at, leaf: self.settings.get(at, {}).get(leaf, leaf), key)

    def missing(self, value: Any, key: str = "") -> dict[tuple[str, str], str | None]:
        """Find the masked texts that nothing here stands behind, as pairs of a key and a text.

        Each maps to the environment variable that can give it again, unless that is ambiguous.
        """
        variables = {
            (at, leaf): _variable_for(at, leaf)
            for at, leaf in leaves(value, key)
            if is_masked(leaf) and leaf not in self.settings.get(at, {})
        }
        uses = collections.Counter(variables.values())
        return {place: name if uses[name] == 1 else None for place, name in variables.items()}

    def with_environment(self, value: Any, key: str = "") -> "Secrets":
        """Return these secrets and the missing ones that environment variables give."""
        settings, texts = dict(self.settings), set(self.texts)
        for (at, shown), name in self.missing(value, key).items():
            if name and (given := os.environ.get(name)):
                # A configured variable's `$NAME` is expanded, and its `$$` is one dollar.
                true = f"{name}={given.replace('$', '$$')}" if at == _VARIABLES else given
                settings[at] = {**settings.get(at, {}), shown: true}
                texts.add(given)
        return msgspec.structs.replace(self, settings=settings, texts=frozenset(texts))


def folder(home: Home) -> Path:
    return home.root / "secrets"


def path(home: Home, experiment_uuid: str) -> Path:
    # An archive or a checkpoint may give any text for a UUID, and it must not lead elsewhere.
    return folder(home) / uuid.uuid5(uuid.NAMESPACE_OID, experiment_uuid).hex


def save(home: Home, experiment_uuid: str, secrets: Secrets) -> None:
    """Store an experiment's secrets in place of any that it had. With none, nothing is written."""
    file, owner = path(home, experiment_uuid), load(home, experiment_uuid).member
    if owner not in (None, secrets.member):
        raise ForbiddenException(
            f"This experiment runs with secrets that {owner} gave, so only {owner} can change the "
            "text of its settings. Clone it, with secrets of your own."
        )
    is_another_users = file.exists() and not os.access(file, os.R_OK)
    if is_another_users or not (secrets.settings or secrets.files):
        return
    with writing_to(folder(home)), contextlib.suppress(FileExistsError):
        folder(home).mkdir(mode=0o700)
        shutil.copymode(home.root, folder(home))  # Each user of a shared store adds files.
    write_private(file, packing.encode(secrets))


def load(home: Home, experiment_uuid: str) -> Secrets:
    """Return an experiment's secrets, or none if they are absent or another Unix user's."""
    file = path(home, experiment_uuid)
    try:
        return packing.decode(file.read_bytes(), Secrets)
    except (FileNotFoundError, PermissionError):
        return Secrets()
    except msgspec.DecodeError:
        raise StorageError(f"The secrets in {file} are malformed. Remove that file.") from None


def has_none(home: Home, experiment_uuid: str) -> bool:
    """Whether nobody, this Unix user or another, has stored secrets for an experiment."""
    return not os.path.lexists(path(home, experiment_uuid))


def for_processes(secrets: Secrets) -> dict[str, str]:
    """Return the variable in which a trial's processes get their secrets, so that no file does.

    If not all texts fit, the longest are left out. The node still masks those in the output.
    """
    texts = sorted(secrets.texts, key=lambda text: (len(text), text))
    ends = itertools.accumulate(len(json.dumps(text)) + 2 for text in texts)
    texts = texts[: bisect.bisect([*ends], _MOST_BYTES - len(json.dumps(secrets.settings)))]
    handed = {"settings": secrets.settings, "texts": texts}
    return {VARIABLE: json.dumps(handed)} if any(handed.values()) else {}


def of_this_process() -> Secrets:
    """Return the secrets that this process was started with, if it is part of a managed trial."""
    return msgspec.convert(json.loads(os.environ.get(VARIABLE, "{}")), Secrets)


def write_private(file: Path, content: bytes) -> None:
    """Replace a file durably with one that only this user can read."""
    with writing_to(file.parent), atomic_write(file, sync=True, sync_parent=True) as partial:
        partial.touch(0o600, exist_ok=False)
        partial.write_bytes(content)


def is_masked(value: Any) -> bool:
    """Whether a value is text with `MASK` in it. A longer row of stars is not that."""
    return isinstance(value, str) and bool(_MASKED.search(value))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the scalars of a config with their dotted keys. Places in lists do not count."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, _below(key, name))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def mapped(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Copy a config, with `change` applied to each of its `leaves`."""
    if isinstance(value, dict):
        return {name: mapped(item, change, _below(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, change, key) for item in value]
    return change(key, value)


def _below(key: str, name: str) -> str:
    return key if name in _OPTIONAL_KEYS else f"{key}.{name}" if key else name


def _variable_for(key: str, shown: str) -> str:
    if key == _VARIABLES:
        return shown.partition("=")[0]
    number = re.search(r" \((\d+)\)$", shown)
    return "UNDETERRED_" + re.sub(r"\W", "_", key).upper() + (f"_{number[1]}" if number else "")
