"""The service of a store that a server holds."""

import contextlib
import itertools
import json
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import msgspec

from undeterred._version import __version__
from undeterred.archive import container
from undeterred.archive.importing import ImportedExperiment
from undeterred.catalog.entities.users import Role, TokenRow, UserRow
from undeterred.catalog.rows import require_name
from undeterred.errors import UndeterredError
from undeterred.link.http import wire
from undeterred.link.http.connection import Connection, pass_on
from undeterred.service.operations import AnyOperation, Service
from undeterred.storage import files
from undeterred.system.home import Home

# A change may rightly take hours, such as an import, or a start that waits for a pause.
_NO_TIMEOUT = httpx.Timeout(None, connect=5)


class RemoteService(Service):
    """Sends each operation to a server, as one request."""

    def __init__(self, home: Home) -> None:
        assert home.url
        self.home = home
        self._connection = Connection(home.url)
        self.users = RemoteUsers(self._connection)

    def call(self, operation: AnyOperation, /, *args: Any, **kwargs: Any) -> Any:
        """Only the arguments that are given are sent, so a server need not know of newer ones."""
        arguments = dict(operation.signature.bind(*args, **kwargs).arguments)
        options: dict[str, Any] = {
            "headers": {"Content-Type": wire.MESSAGE, wire.VERSION_HEADER: __version__}
        }
        if operation.upload:
            items = arguments.pop(operation.upload)
            options["content"] = wire.framed(itertools.chain([arguments], items))
            options["headers"]["Content-Type"] = wire.STREAM
        else:
            options["content"] = wire.encode(arguments)
        if operation.role is not Role.VIEWER:
            options["timeout"] = _NO_TIMEOUT
        if operation.item_type("return"):
            stream = self._stream(operation, options)
            next(stream)  # A refusal is raised by the call, and not when its result is first used.
            return stream
        content = self._connection.request("POST", operation.path, **options).content
        with self._decoding():
            answer = wire.typed(wire.decode(content), wire.Answer)
        pass_on(answer.warnings)
        with self._decoding(answer.version):
            return wire.typed(answer.result, operation.types["return"])

    def _stream(self, operation: AnyOperation, options: dict[str, Any]) -> Iterator[Any]:
        with self._connection.streaming("POST", operation.path, **options) as response:
            frames = wire.unframed(response.iter_bytes())
            with self._decoding():
                answer = wire.typed(next(frames, None), wire.Answer)
            pass_on(answer.warnings)
            yield None
            with self._decoding(answer.version):
                yield from (wire.typed(item, operation.item_type("return")) for item in frames)

    @contextlib.contextmanager
    def _decoding(self, version: str = "unknown") -> Iterator[None]:
        try:
            yield
        except msgspec.DecodeError as error:
            raise UndeterredError(
                f"The answer of {self.home.url} cannot be read ({error}). Its Undeterred's version "
                f"is {version}, and this one's is {__version__}: use the same on both sides."
            ) from None

    def export_archive(self, experiment_ids: list[int], path: Path) -> None:
        with container.new_file(path) as partial:
            files.write(partial, self.archives.pack(experiment_ids))

    def import_archive(self, path: Path) -> list[ImportedExperiment]:
        return self.archives.unpack(str(path), files.blocks(path))


class RemoteUsers:
    """A server's users and tokens, through REST routes that have access rules of their own."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def caller(self) -> TokenRow:
        return msgspec.convert(self._request("GET", "/me"), TokenRow)

    def all(self) -> list[UserRow]:
        return msgspec.convert(self._request("GET", "/users"), list[UserRow])

    def create(self, name: str, role: Role) -> str:
        return str(self._request("POST", "/users", name=name, role=role)["token"])

    def set_role(self, name: str, role: Role) -> None:
        self._request("PATCH", _path_of(name), role=role)

    def delete(self, name: str) -> None:
        self._request("DELETE", _path_of(name))

    def issue_token(self, name: str, note: str = "") -> str:
        return str(self._request("POST", "/tokens", user=name, note=note)["token"])

    def tokens(self) -> list[TokenRow]:
        return msgspec.convert(self._request("GET", "/tokens"), list[TokenRow])

    def revoke_token(self, token_id: int) -> None:
        self._request("DELETE", f"/tokens/{token_id}")

    def _request(self, method: str, path: str, **fields: str) -> Any:
        answer = self._connection.request(method, path, json=fields or None).content
        return json.loads(answer) if answer else None


def _path_of(name: str) -> str:
    """Dots are quoted too, as a name such as `..` would otherwise lead to another route."""
    require_name("user's name", name)
    return "/users/" + urllib.parse.quote(name, safe="").replace(".", "%2E")
