"""Who may use a server. Tokens are kept only as hashes, so each is shown once."""

import enum
import hashlib
import secrets
import time

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.rows import require_name
from undeterred.catalog.sql import fetch, has_id
from undeterred.errors import NotFoundException, UndeterredError, suggestion

SESSION_SECONDS = 30 * 24 * 3600
# Noting every use would make every request a write.
_USE_PRECISION_SECONDS = 3600


class Role(str, enum.Enum):
    """A user's level of access. Each may do all that the ones before it may."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"

    def covers(self, needed: "Role") -> bool:
        return list(Role).index(self) >= list(Role).index(needed)


class Origin(str, enum.Enum):
    ISSUED = "issued"
    LINK = "link"  # Printed by `serve`.
    ENVIRONMENT = "environment"  # Given to `serve` as UNDETERRED_TOKEN.
    SESSION = "session"  # A browser's, which ends with the token that it logged in with.


class UserRow(msgspec.Struct, frozen=True):
    id: int
    name: str
    role: Role
    created: float


class TokenRow(msgspec.Struct, frozen=True):
    id: int
    user_id: int
    user: str
    role: Role
    origin: Origin
    note: str
    created: float
    used: float | None


_TOKENS = sa.select(t.tokens, t.users.c.name.label("user"), t.users.c.role).join(t.users)


class Users:
    """Creates users, and issues and checks their tokens."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[UserRow]:
        with self._database.reading() as connection:
            return fetch(connection, t.users.select().order_by(t.users.c.id), UserRow)

    def create(self, name: str, role: Role) -> str:
        """Create a user, and return its first token."""
        require_name("user's name", name)
        with self._database.writing() as connection:
            if connection.scalar(sa.select(t.users.c.id).filter_by(name=name)):
                raise UndeterredError(f"There is already a user {name!r}.")
            return _add_token(connection, _add_user(connection, name, role), Origin.ISSUED)

    def set_role(self, name: str, role: Role) -> None:
        with self._database.writing() as connection:
            own = t.users.update().filter_by(id=_user_id(connection, name))
            connection.execute(own.values(role=role))

    def delete(self, name: str) -> None:
        """Delete a user and its tokens. Its experiments stay."""
        with self._database.writing() as connection:
            connection.execute(t.users.delete().filter_by(id=_user_id(connection, name)))

    def issue_token(self, name: str, note: str = "") -> str:
        with self._database.writing() as connection:
            return _add_token(connection, _user_id(connection, name), Origin.ISSUED, note=note)

    def tokens(self) -> list[TokenRow]:
        query = _TOKENS.where(t.tokens.c.origin != Origin.SESSION).order_by(t.tokens.c.id)
        with self._database.reading() as connection:
            return fetch(connection, query, TokenRow)

    def revoke_token(self, token_id: int) -> None:
        with self._database.writing() as connection:
            revoking = t.tokens.delete().where(has_id(t.tokens.c.id, token_id))
            if not connection.execute(revoking).rowcount:
                raise NotFoundException(f"There is no token {token_id}.")

    def admit_owner(self, name: str, given: str | None) -> str:
        """A token for whoever starts the server, who could change the store's files anyway.

        Earlier links that were used stay good, so that running scripts outlive a restart. A
        `given` token lasts until the server is started with another, or with none.
        """
        c = t.tokens.c
        with self._database.housekeeping(), self._database.writing() as connection:
            is_another = c.sha256 != hashed(given or "")
            replaced = (c.origin == Origin.ENVIRONMENT) & is_another
            unused = (c.origin == Origin.LINK) & c.used.is_(None) & is_another
            expired = (c.origin == Origin.SESSION) & (c.created < time.time() - SESSION_SECONDS)
            connection.execute(t.tokens.delete().where(replaced | unused | expired))
            if given and connection.scalar(sa.select(c.id).filter_by(sha256=hashed(given))):
                return given
            user_id = connection.scalar(sa.select(t.users.c.id).filter_by(name=name))
            user_id = user_id or _add_user(connection, name, Role.ADMIN)
            connection.execute(t.users.update().filter_by(id=user_id).values(role=Role.ADMIN))
            origin = Origin.ENVIRONMENT if given else Origin.LINK
            return _add_token(connection, user_id, origin, secret=given)

    def begin_session(self, token: TokenRow) -> str:
        with self._database.housekeeping(), self._database.writing() as connection:
            return _add_token(connection, token.user_id, Origin.SESSION, parent_id=token.id)

    def end_session(self, token: TokenRow) -> None:
        with self._database.housekeeping():
            self.revoke_token(token.id)

    def authenticate(self, secret: str) -> TokenRow | None:
        now, c = time.time(), t.tokens.c
        is_good = (c.origin != Origin.SESSION) | (c.created > now - SESSION_SECONDS)
        with self._database.reading() as connection:
            found = fetch(connection, _TOKENS.where(c.sha256 == hashed(secret), is_good), TokenRow)
        return found[0] if found else None

    def note_use(self, token: TokenRow) -> None:
        if (token.used or 0) < time.time() - _USE_PRECISION_SECONDS:
            with self._database.housekeeping(), self._database.writing() as connection:
                own = t.tokens.update().filter_by(id=token.id)
                connection.execute(own.values(used=time.time()))


def hashed(secret: str) -> str:
    """Hash a token. Ours are 256 random bits, which need no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def _add_user(connection: sa.Connection, name: str, role: Role) -> int:
    row = {"name": name, "role": role, "created": time.time()}
    return int(connection.execute(t.users.insert().returning(t.users.c.id), row).scalar_one())


def _add_token(
    connection: sa.Connection,
    user_id: int,
    origin: Origin,
    *,
    secret: str | None = None,
    note: str = "",
    parent_id: int | None = None,
) -> str:
    secret = secret or f"und_{secrets.token_hex(32)}"
    row = {"user_id": user_id, "parent_id": parent_id, "origin": origin, "note": note}
    connection.execute(t.tokens.insert(), {**row, "sha256": hashed(secret), "created": time.time()})
    return secret


def _user_id(connection: sa.Connection, name: str) -> int:
    known = dict(connection.execute(sa.select(t.users.c.name, t.users.c.id)).all())
    if name not in known:
        raise NotFoundException(f"There is no user {name!r}. {suggestion(name, known)}")
    return int(known[name])
