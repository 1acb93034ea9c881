"""A server's users and tokens, which it offers through routes with rules of their own."""

import json
import urllib.parse
from typing import Any

import msgspec

from undeterred.catalog.entities.users import Role, TokenRow, UserRow
from undeterred.catalog.rows import require_name
from undeterred.link.http.connection import Connection


class RemoteUsers:
    """Those methods of `Users` that commands call."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def caller(self) -> TokenRow:
        return msgspec.convert(self._ask("GET", "/me"), TokenRow)

    def all(self) -> list[UserRow]:
        return msgspec.convert(self._ask("GET", "/users"), list[UserRow])

    def create(self, name: str, role: Role) -> str:
        return str(self._ask("POST", "/users", name=name, role=role)["token"])

    def set_role(self, name: str, role: Role) -> None:
        self._ask("PATCH", _path_of(name), role=role)

    def delete(self, name: str) -> None:
        self._ask("DELETE", _path_of(name))

    def issue_token(self, name: str, note: str = "") -> str:
        return str(self._ask("POST", "/tokens", user=name, note=note)["token"])

    def tokens(self) -> list[TokenRow]:
        return msgspec.convert(self._ask("GET", "/tokens"), list[TokenRow])

    def revoke_token(self, token_id: int) -> None:
        self._ask("DELETE", f"/tokens/{token_id}")

    def _ask(self, method: str, path: str, **fields: str) -> Any:
        answer = self._connection.request(method, path, json=fields or None).content
        return json.loads(answer) if answer else None


def _path_of(name: str) -> str:
    """Dots are quoted too, as a name such as `..` would otherwise lead to another route."""
    require_name("user's name", name)
    return "/users/" + urllib.parse.quote(name, safe="").replace(".", "%2E")
