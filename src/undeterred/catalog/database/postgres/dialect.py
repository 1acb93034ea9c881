"""Make PostgreSQL treat text and integers as SQLite does, so that no query needs to know."""

from typing import Any, ClassVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.base import PGTypeCompiler
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

URL = "postgresql+undeterred://"
registry.register("postgresql.undeterred", __name__, "Dialect")

# Text cannot hold NUL, which a log line may. Unicode keeps these two for a program's own use.
_ESCAPE, _NUL = "\uffff", "\uffff\ufffe"


class _TypeCompiler(PGTypeCompiler):
    def visit_text(self, type_: sa.Text, **_: Any) -> str:
        """Text sorts by code point, whatever the database's locale."""
        return 'TEXT COLLATE "C"'


class Dialect(PGDialect_psycopg):
    supports_statement_cache = True
    type_compiler_cls = _TypeCompiler
    # The stock types cast each value to its column's, so that a huge id is an error and not a miss.
    colspecs: ClassVar = {  # type: ignore[misc]
        **PGDialect_psycopg.colspecs,
        sa.Integer: sa.Integer,
        sa.BigInteger: sa.BigInteger,
    }


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        return obj.replace(_ESCAPE, 2 * _ESCAPE).replace("\0", _NUL).encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        text = str(data, "utf-8")
        if _ESCAPE not in text:
            return text
        return _ESCAPE.join(part.replace(_NUL, "\0") for part in text.split(2 * _ESCAPE))


def adapt(connection: psycopg.Connection[Any]) -> None:
    connection.adapters.register_dumper(str, _TextDumper)
    for kind in ("text", "varchar"):
        connection.adapters.register_loader(kind, _TextLoader)
