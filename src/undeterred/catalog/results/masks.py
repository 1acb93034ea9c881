"""Mask an experiment's secrets in whatever is read for a user, and leave the store as it is.

Earlier releases stored secrets in the clear, and a paused experiment still needs them. So they are
found in such an experiment's rows and code as it is read. A newer one costs a look-up of its key.
"""

import contextlib
import dataclasses
import functools
import json
import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.sql import batches
from undeterred.errors import NotFoundException, StorageError
from undeterred.storage import files, private_files, snapshot
from undeterred.storage.masked_files import BINARY_PATCH, FileMask
from undeterred.system import secrets
from undeterred.system.disk import ScratchFolder
from undeterred.system.home import Home
from undeterred.system.masking import MASK, Masker, secrets_in
from undeterred.system.secret_detection import is_credential_file
from undeterred.system.secrets import Secrets

Row = dict[str, Any]

_CONFIGS = {"config": "", "written_config": "", "hparams": "hyperparameters"}
# The columns, of whichever table or query, whose content a user chose.
_MASKED = frozenset(
    [
        *(*_CONFIGS, "provenance", "packages", "description", "notes", "labels", "error", "status"),
        *("metadata", "text", "metrics", "batch_metrics", "validation"),
        *("latest_training", "latest_validation"),
    ]
)
_IS_OLDER = t.experiments.c.masked.is_not(True)
_IDS: sa.BindParameter[Any] = sa.bindparam("ids", expanding=True)
_OLDER = sa.select(t.experiments.c.id, t.experiments.c.uuid).where(_IS_OLDER)
_OLDER_AMONG = {
    "experiment": _OLDER.add_columns(t.experiments.c.id).where(t.experiments.c.id.in_(_IDS)),
    "trial": _OLDER.add_columns(t.trials.c.id).join(t.trials).where(t.trials.c.id.in_(_IDS)),
}


@dataclasses.dataclass(frozen=True)
class Code:
    """A snapshot that holds no secret, and what was taken out of the stored one to make it."""

    home: Home
    snapshot: str
    withheld: Secrets


class Masks:
    """The masks of one store's experiments. Any number of threads may use it."""

    def __init__(self, home: Home, database: Database) -> None:
        self._home = home
        self._database = database
        # By UUID, as a restored catalog gives out ids again.
        self._found: dict[str, tuple[Secrets, str | None]] = {}
        self._codes: dict[tuple[str, frozenset[str]], Code] = {}
        self._searching = threading.Lock()

    def mask_rows(
        self, connection: sa.Connection, rows: Sequence[Row], *, with_code: bool = False
    ) -> None:
        """Mask one query's rows in place, if they belong to experiments."""
        if not rows or _MASKED.union(["data"]).isdisjoint(rows[0]):
            return
        if not (owner := _owner_column(rows[0])):
            return
        kind, column = owner
        older = {
            own: (experiment_id, uuid)
            for some in batches([*{row[column] for row in rows}])
            for experiment_id, uuid, own in connection.execute(_OLDER_AMONG[kind], {"ids": some})
        }
        for row in rows:
            if experiment := older.get(row[column]):
                # Listings would be slow if each of their rows had its code searched.
                is_listed = not _CONFIGS.keys().isdisjoint(row) and not row.get("error")
                found = self._older(*experiment, with_code=with_code or not is_listed)
                row.update(_masked_row(row, found))

    def shown_texts(self, connection: sa.Connection, hparam: str) -> dict[str, str]:
        """The masked form of those of a hyperparameter's texts, or else of names, that have one."""
        if not connection.execute(_OLDER.limit(1)).first():
            return {}
        column = t.hparams.c.text if hparam else t.experiments.c.name
        query = _OLDER.add_columns(t.experiments.c.managed, column).where(column.is_not(None))
        if hparam:
            query = query.select_from(t.experiments.join(t.trials).join(t.hparams))
            query = query.where(t.hparams.c.name == hparam)
        shown = {}
        for experiment_id, uuid, is_managed, text in connection.execute(query.distinct()):
            # Scripts may be thousands, and what they recorded has been masked once already.
            known = self._older(experiment_id, uuid, with_code=False).texts if is_managed else ()
            if (masked := _masked_leaf(text, hparam, frozenset(known))) != text:
                shown[text] = masked
        return shown

    def secrets(self, experiment_id: int) -> Secrets:
        """An experiment's secrets: those in its file, or for an older one those that it holds."""
        with self._database.reading() as connection:
            query = sa.select(t.experiments.c.uuid, _IS_OLDER).filter_by(id=experiment_id)
            uuid, is_older = connection.execute(query).first() or ("", False)
        saved = secrets.load(self._home, uuid)  # It changes if a continuation gives a new one.
        if not is_older:
            return saved
        found = self._older(experiment_id, uuid, with_code=True)
        return msgspec.structs.replace(found, texts=found.texts | saved.texts)

    def files(self, experiment_id: int) -> FileMask:
        return FileMask(self.secrets(experiment_id).texts)

    def code(self, experiment_id: int) -> Code | None:
        """An older experiment's code, if it has any. A newer one's is safe as it is stored."""
        with self._database.reading() as connection:
            if not (older := connection.execute(_OLDER.filter_by(id=experiment_id)).first()):
                return None
        found, code = self._in_catalog(*older)
        return self._code(code, found.texts) if code else None

    def _older(self, experiment_id: int, uuid: str, *, with_code: bool) -> Secrets:
        found, code = self._in_catalog(experiment_id, uuid)
        if not (with_code and code):
            return found
        try:
            withheld = self._code(code, found.texts).withheld
        except (NotFoundException, StorageError):
            if snapshot.is_sound(self._home, code):
                raise
            return found  # Lost code must not take the results with it.
        return msgspec.structs.replace(
            found, files=withheld.files | found.files, texts=withheld.texts | found.texts
        )

    def _in_catalog(self, experiment_id: int, uuid: str) -> tuple[Secrets, str | None]:
        """The secrets in an older experiment's rows, and the name of its snapshot."""
        from undeterred.config import masked, secrets_of

        if uuid in self._found:
            return self._found[uuid]
        of_trials = t.trials.c.experiment_id == experiment_id
        with self._database.reading() as connection:
            row = connection.execute(t.experiments.select().filter_by(id=experiment_id)).one()
            recorded = [
                row.provenance,
                *connection.scalars(sa.select(t.trials.c.hparams).where(of_trials)),
                *connection.scalars(
                    sa.select(t.attempts.c.provenance).join(t.trials).where(of_trials).distinct()
                ),
            ]
        found = secrets.load(self._home, uuid)  # A clone of an older one has such a file.
        if secrets.has_none(self._home, uuid):
            found = found.with_own_stars(row.config, masked)
        texts = {*found.texts, *secrets_in(recorded)}
        texts.update(*map(secrets_of, (row.config, row.written_config)))
        for config in (row.config, row.written_config):
            found = found.adding(config, masked(config, texts))
        self._found[uuid] = msgspec.structs.replace(found, texts=frozenset(texts)), row.snapshot
        return self._found[uuid]

    def _code(self, name: str, known: frozenset[str]) -> Code:
        if (name, known) not in self._codes:
            with self._searching:  # A page asks several things at once.
                self._codes[name, known] = self._codes.get((name, known)) or self._search(
                    name, known
                )
        return self._codes[name, known]

    def _search(self, name: str, known: frozenset[str]) -> Code:
        """Treat a snapshot as its folder would be treated if it were submitted today."""
        with tempfile.TemporaryDirectory(dir=self._scratch.path) as folder:
            snapshot.extract(self._home, name, Path(folder))
            names = files.listing(Path(folder))
            listing = snapshot.Listing({own: Path(folder, own) for own in names})
            if not (withheld := private_files.withhold(listing, known)).files:
                return Code(self._home, name, withheld)
            home = Home(self._scratch.path)
            return Code(home, snapshot.save(home, listing), withheld)

    @functools.cached_property
    def _scratch(self) -> ScratchFolder:
        return ScratchFolder("undeterred-code-")


class MaskedDatabase(Database):
    """A catalog whose readers get masked rows from `sql.as_dicts`. Writers get the true ones."""

    def __init__(self, database: Database, masks: Masks) -> None:
        self.name, self.is_read_only = database.name, database.is_read_only
        self._database = database
        self._masks = masks

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._database.reading() as connection:
            yield connection.execution_options(masks=self._masks)

    def writing(self) -> Any:
        return self._database.writing()

    _locked = writing


def _owner_column(columns: Collection[str]) -> tuple[str, str] | None:
    """Whether rows belong to experiments or to trials, and the column with the id of theirs."""
    for kind, own_column in (("experiment", "config"), ("trial", "hparams")):
        if f"{kind}_id" in columns:
            return kind, f"{kind}_id"
        if own_column in columns:
            return kind, "id"
    return None


def _masked_row(row: Mapping[str, Any], found: Secrets) -> Row:
    """The columns that masking may change."""
    chosen = {name: row[name] for name in _MASKED.intersection(row)}
    chosen |= {name: found.hidden(row[name], key) for name, key in _CONFIGS.items() if name in row}
    if "labels" in row:  # Elsewhere a name is a key.
        chosen["name"] = row["name"]
    masker = Masker({}, found.texts)
    shown = dict(masker.value(chosen))
    if isinstance(git := (row.get("provenance") or {}).get("git"), dict) and git.get("diff"):
        diff = "".join(_masked_patches(git["diff"], masker))
        notes = {"diff_masked": True} if diff != git["diff"] else {}
        shown["provenance"]["git"] |= {"diff": diff, **notes}
    if "number" in row and "text" in row:  # The index of hyperparameters.
        shown["text"] = row["text"] and _masked_leaf(row["text"], row["name"], found.texts)
        if (
            (number := row["number"])
            and number.is_integer()
            and secrets_in(int(number), row["name"])
        ):
            shown |= {"number": None, "text": MASK}
    if "data" in row:
        shown["data"] = FileMask(found.texts).content("media.json", row["data"]) or b""
    if row.get("files"):
        shown["files"] = {n: f for n, f in row["files"].items() if not is_credential_file(n, b"")}
    return shown


def _masked_patches(diff: str, masker: Masker) -> Iterator[str]:
    """Each file's patch, but for credential files. Binary ones were searched before encoding."""
    for patch in re.split(r"^(?=diff --git )", diff, flags=re.MULTILINE):
        if not is_credential_file(patch.partition("\n")[0].rpartition(" b/")[2], b""):
            yield patch if BINARY_PATCH in patch else masker.text(patch)


@functools.lru_cache(maxsize=4096)
def _masked_leaf(text: str, name: str, known: frozenset[str]) -> str:
    """Mask a hyperparameter as it is indexed, which for a list is as JSON."""
    with contextlib.suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            shown = Masker({}, known).value(items, name)
            return text if shown == items else json.dumps(shown)
    return str(Masker({}, known).value(text, name))
