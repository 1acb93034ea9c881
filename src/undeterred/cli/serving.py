"""The `serve` command."""

from typing import Annotated

import typer

from undeterred.cli import garbage


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    public_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where a reverse proxy shows it, with any path prefix."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Another host name to answer to. May be repeated."),
    ] = None,
) -> None:
    """Serve the web pages and the REST API, and print a link that logs you in."""
    from undeterred.server import serving
    from undeterred.server.address import Address

    address = Address(host, public_url, allow_host or ())
    garbage.collect_as_usual()
    serving.serve(host, port, address, lambda line: print(line, flush=True))
