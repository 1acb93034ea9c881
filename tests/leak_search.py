"""Search stored and served bytes for planted secrets, inside whatever packs them.

It uses nothing of the product's, so it does not share the product's idea of a secret or a format.
"""

import contextlib
import io
import itertools
import re
import sqlite3
import zipfile
import zlib

import zstandard

_DEEPEST = 5
_DECOMPRESSORS = {
    b"\x1f\x8b\x08": lambda: zlib.decompressobj(wbits=31),
    b"\x28\xb5\x2f\xfd": lambda: zstandard.ZstdDecompressor().decompressobj(),
    **dict.fromkeys((b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"), zlib.decompressobj),
}


def unpacked(data, depth=0):
    """The bytes themselves, and those of every compressed stream that starts anywhere in them."""
    yield data
    if depth < _DEEPEST:
        for inner in _streams(data):
            yield from unpacked(inner, depth + 1)


def _streams(data):
    view = memoryview(data)
    for magic, decompressor in _DECOMPRESSORS.items():
        for match in re.finditer(re.escape(magic), data):
            with contextlib.suppress(zlib.error, zstandard.ZstdError):
                yield decompressor().decompress(view[match.start() :])
    for match in re.finditer(b"PK\x05\x06", data):  # The last record of a zip file.
        with (
            contextlib.suppress(zipfile.BadZipFile),
            zipfile.ZipFile(io.BytesIO(view[: match.start() + 22])) as archive,
        ):
            yield from map(archive.read, archive.namelist())


def stored(folder):
    """Each file's name and bytes. A catalog's cells come too, since its pages cut long ones."""
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            yield str(path.relative_to(folder)), path.read_bytes()
    with contextlib.closing(sqlite3.connect(folder / "catalog.db")) as catalog:
        catalog.text_factory = bytes
        for (table,) in catalog.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            for row in catalog.execute(f'SELECT * FROM "{table.decode()}"'):
                cells = (cell for cell in row if isinstance(cell, bytes))
                yield from ((f"catalog table {table.decode()}", cell) for cell in cells)


def served(http, **values):
    """The answer of every GET route that the server describes, with each of these parameters.

    It fails on a route that needs a parameter which is not given, so a new route cannot be missed.
    """
    for path, methods in http.get("/api/v1/openapi.json").json()["paths"].items():
        if "get" not in methods or "/attempts/" in path:  # Those answer only a running attempt.
            continue
        parameters = methods["get"].get("parameters", [])
        names = [one["name"] for one in parameters if one["required"] or one["name"] in values]
        for choice in itertools.product(*(values[name] for name in names)):
            chosen = dict(zip(names, choice, strict=True))
            query = {name: value for name, value in chosen.items() if f"{{{name}}}" not in path}
            response = http.get(path.format(**chosen), params=query)
            assert response.status_code < 500, f"{response.url}: {response.text}"
            yield str(response.url), response.content


def leaks(secrets, sources):
    """For each secret that is found, by its name, the sources that hold it."""
    found = {}
    for source, data in sources:
        for content in unpacked(data):
            for name, secret in secrets.items():
                if secret.encode() in content:
                    found.setdefault(name, set()).add(source)
    return found
