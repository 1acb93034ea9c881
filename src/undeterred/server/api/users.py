"""Users and their tokens."""

from typing import Annotated

import msgspec
from fastapi import Body

from undeterred.catalog.entities.users import Role, TokenRow, UserRow
from undeterred.errors import ForbiddenException
from undeterred.server.routing import Caller, Routes, UnrefreshedStore

routes = Routes("users")

_Field = Body(embed=True)


class NewToken(msgspec.Struct):
    """Shown this once: only its hash is kept."""

    token: str


@routes.get("/me")
def who_am_i(caller: Caller) -> TokenRow:
    """The token that made this request, and its user."""
    return caller


@routes.get("/users", Role.ADMIN)
def list_users(store: UnrefreshedStore) -> list[UserRow]:
    return store.users.all()


@routes.post("/users", Role.ADMIN)
def create_user(
    store: UnrefreshedStore,
    name: Annotated[str, _Field],
    role: Annotated[Role, _Field] = Role.MEMBER,
) -> NewToken:
    return NewToken(store.users.create(name, role))


@routes.add("PATCH", "/users/{name:path}", Role.ADMIN)
def set_role(store: UnrefreshedStore, name: str, role: Annotated[Role, _Field]) -> None:
    store.users.set_role(name, role)


@routes.add("DELETE", "/users/{name:path}", Role.ADMIN)
def delete_user(store: UnrefreshedStore, name: str) -> None:
    store.users.delete(name)


@routes.get("/tokens")
def list_tokens(store: UnrefreshedStore, caller: Caller) -> list[TokenRow]:
    """One's own, or for an admin everyone's."""
    everyones = store.users.tokens()
    return [t for t in everyones if caller.role is Role.ADMIN or t.user_id == caller.user_id]


@routes.post("/tokens", Role.ADMIN)
def issue_token(
    store: UnrefreshedStore, user: Annotated[str, _Field], note: Annotated[str, _Field] = ""
) -> NewToken:
    """For admins alone, so that revoking a token that has leaked is the end of it."""
    return NewToken(store.users.issue_token(user, note))


@routes.add("DELETE", "/tokens/{token_id}", Role.VIEWER)
def revoke_token(store: UnrefreshedStore, caller: Caller, token_id: int) -> None:
    """One's own, or for an admin anyone's. The browsers that logged in with it are logged out."""
    own = {token.id for token in list_tokens(store, caller)}
    if caller.role is not Role.ADMIN and token_id not in own:
        raise ForbiddenException(f"{caller.user} has no token {token_id}.")
    store.users.revoke_token(token_id)
