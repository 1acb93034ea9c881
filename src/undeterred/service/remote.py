"""A store that a server holds."""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import msgspec

from undeterred._version import __version__
from undeterred.archive import container
from undeterred.archive.importing import ImportedExperiment
from undeterred.catalog.entities.users import Role
from undeterred.errors import UndeterredError
from undeterred.link.http import wire
from undeterred.link.http.connection import Connection, pass_on
from undeterred.service.operations import OPERATIONS, Operation
from undeterred.service.store import Service
from undeterred.service.users import RemoteUsers
from undeterred.storage import files
from undeterred.system.home import Home

# A change may rightly take hours, such as an import, or a start that waits for a pause.
_PATIENT = httpx.Timeout(None, connect=5)


class RemoteStore(Service):
    users: RemoteUsers

    def __init__(self, home: Home) -> None:
        assert home.url
        self.home = home
        self._connection = Connection(home.url)
        for operation in OPERATIONS:
            facet = vars(self).setdefault(operation.facet, types.SimpleNamespace())
            setattr(facet, operation.method, functools.partial(self._call, operation))
        # These two name a file on this machine.
        vars(self.archives).update(export_to=self._export_to, import_from=self._import_from)
        self.users = RemoteUsers(self._connection)

    def _call(self, operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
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
            options["timeout"] = _PATIENT
        if operation.item_type("return"):
            stream = self._stream(operation, options)
            next(stream)  # A refusal is raised by the call, and not when its result is first used.
            return stream
        content = self._connection.request("POST", operation.path, **options).content
        with self._understanding():
            answer = wire.typed(wire.decode(content), wire.Answer)
        pass_on(answer.warnings)
        with self._understanding(answer.version):
            return wire.typed(answer.result, operation.types["return"])

    def _stream(self, operation: Operation, options: dict[str, Any]) -> Iterator[Any]:
        with self._connection.streaming("POST", operation.path, **options) as response:
            frames = wire.unframed(response.iter_bytes())
            with self._understanding():
                answer = wire.typed(next(frames, None), wire.Answer)
            pass_on(answer.warnings)
            yield None
            with self._understanding(answer.version):
                yield from (wire.typed(item, operation.item_type("return")) for item in frames)

    @contextlib.contextmanager
    def _understanding(self, version: str = "unknown") -> Iterator[None]:
        try:
            yield
        except msgspec.DecodeError as error:
            raise UndeterredError(
                f"The answer of {self.home.url} cannot be read ({error}). Its Undeterred's version "
                f"is {version}, and this one's is {__version__}: use the same on both sides."
            ) from None

    def _export_to(self, experiment_ids: list[int], path: Path) -> None:
        with container.new_file(path) as partial:
            files.write(partial, self.archives.pack(experiment_ids))

    def _import_from(self, path: Path) -> list[ImportedExperiment]:
        return self.archives.unpack(str(path), files.blocks(path))
