"""Create a catalog, or bring an older one up to today's schema."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from undeterred.catalog import schema
from undeterred.errors import StorageError
from undeterred.system import permissions
from undeterred.system.disk import writing_to
from undeterred.system.home import Home


@contextlib.contextmanager
def alone_in(home: Home) -> Iterator[None]:
    with writing_to(home.root), permissions.lock(home.catalog.with_suffix(".db.lock")):
        yield


def revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def bring_up_to_date(connection: sa.Connection, home: Home) -> None:
    revision = revision_of(connection)
    if revision is None:
        _create(connection)
    elif revision < schema.REVISION:
        upgrade(connection)
    elif revision > schema.REVISION:
        raise StorageError(
            f"The store {home.root} was written by a newer Undeterred. Upgrade to open it."
        )


def upgrade(connection: sa.Connection) -> None:
    import alembic.command
    import alembic.config

    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", "undeterred.catalog:migrations")
    alembic.command.upgrade(config, "head")


def _create(connection: sa.Connection) -> None:
    """A new catalog has nothing to migrate, and Alembic takes a quarter of a second to import."""
    schema.tables.create_all(connection, checkfirst=False)
    connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)")
    connection.execute(sa.text("INSERT INTO alembic_version VALUES (:at)"), {"at": schema.REVISION})
