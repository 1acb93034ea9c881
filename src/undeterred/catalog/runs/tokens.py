"""The token with which a managed trial reports from a node, good for one attempt until it ends."""

import secrets

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities.users import hashed
from undeterred.catalog.rows import AttemptRow
from undeterred.catalog.store import Store

# So that a server knows in which table to look, and a person which kind has leaked.
PREFIX = "und_attempt_"

_OPEN_ATTEMPT = (
    sa.select(t.attempts.c.uuid)
    .join(t.attempt_tokens)
    .where(t.attempt_tokens.c.sha256 == sa.bindparam("sha256"), t.attempts.c.ended.is_(None))
)


class AttemptToken(msgspec.Struct, frozen=True):
    attempt_uuid: str


def issue(store: Store, attempt: AttemptRow) -> str:
    """Make a token for an attempt, which replaces any earlier one, and return its secret."""
    secret = PREFIX + secrets.token_hex(32)
    with store.database.writing() as connection:
        connection.execute(t.attempt_tokens.delete().filter_by(attempt_id=attempt.id))
        row = {"attempt_id": attempt.id, "sha256": hashed(secret)}
        connection.execute(t.attempt_tokens.insert(), row)
    return secret


def authenticate(store: Store, secret: str) -> AttemptToken | None:
    with store.database.reading() as connection:
        attempt_uuid = connection.scalar(_OPEN_ATTEMPT, {"sha256": hashed(secret)})
    return AttemptToken(attempt_uuid) if attempt_uuid else None
