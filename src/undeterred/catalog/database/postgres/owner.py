"""The catalog's half of a pairing: which store folder it belongs to."""

import uuid
from pathlib import Path

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.pairing import Pairing, WrongCatalog
from undeterred.system.home import Home

# Like Alembic's table, it is read before any migration runs, and so is not among their tables.
table = sa.Table(
    "store_folder",
    sa.MetaData(),
    sa.Column("uuid", sa.Text, primary_key=True),
    sa.Column("path", sa.Text, nullable=False),
)


def is_settled(connection: sa.Connection, home: Home, pairing: Pairing) -> bool:
    owner = _owner(connection)
    return owner is not None and tuple(owner) == (pairing.uuid, str(home.root))


def claim(connection: sa.Connection, home: Home, database: str) -> str:
    """Return the store's UUID, having made the database this folder's if both are unused."""
    owner, pairing = _owner(connection), Pairing.of(home)
    if pairing is None:
        _require_unused(home)
        if owner is None:
            return _adopt(connection, home, database)
        # A crash may have come between the two halves of a pairing.
        if owner.path != str(home.root) or connection.scalar(sa.select(t.experiments.c.id)):
            raise _taken(database, owner.path, home)
    elif owner is None or owner.uuid != pairing.uuid:
        raise not_ours(home, pairing, database)
    elif owner.path != str(home.root):
        before = Home(Path(owner.path))
        if (other := Pairing.of(before)) and other.uuid == owner.uuid:
            if not before.catalog.samefile(home.catalog):
                raise _taken(database, owner.path, home)
        else:  # The folder was moved, and not copied.
            connection.execute(table.update().values(path=str(home.root)))
    return str(owner.uuid)


def not_ours(home: Home, pairing: Pairing, database: str) -> WrongCatalog:
    return WrongCatalog(
        f"{database} does not hold the catalog of the store {home.root}, which was created in "
        f"{pairing.database}. Correct UNDETERRED_DATABASE, or restore that database."
    )


def _owner(connection: sa.Connection) -> "sa.Row[str, str] | None":
    exists = sa.inspect(connection).has_table(table.name)
    return connection.execute(table.select()).first() if exists else None


def _adopt(connection: sa.Connection, home: Home, database: str) -> str:
    if held := sa.inspect(connection).get_table_names():
        raise WrongCatalog(
            f"A new catalog needs an empty database, but {database} has a table {min(held)!r}."
        )
    row = {"uuid": str(uuid.uuid4()), "path": str(home.root)}
    table.create(connection)
    connection.execute(table.insert(), row)
    return row["uuid"]


def _require_unused(home: Home) -> None:
    if home.catalog.exists():
        raise WrongCatalog(
            f"The store {home.root} has its catalog in SQLite. Unset UNDETERRED_DATABASE, or set "
            "UNDETERRED_HOME to a new folder; `undeterred export` and `import` move results there."
        )
    if any(home.journals.iterdir()) or any(home.root.glob("trials/*")):
        raise WrongCatalog(
            f"The store {home.root} holds results, but {home.catalog.name}, which says where their "
            "catalog is, is missing. Restore that file, or set UNDETERRED_HOME to a new folder."
        )


def _taken(database: str, path: str, home: Home) -> WrongCatalog:
    if path == str(home.root):
        return WrongCatalog(
            f"{database} is the catalog of a store that is no longer in {path}. Restore that "
            "folder, or set UNDETERRED_DATABASE to an empty database."
        )
    return WrongCatalog(
        f"{database} is the catalog of the store {path}, and not of {home.root}. "
        "Set UNDETERRED_HOME to that folder, or UNDETERRED_DATABASE to an empty database."
    )
