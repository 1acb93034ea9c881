"""The `user` and `token` commands, which say who may use a server."""

import contextlib
import enum
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from undeterred.cli import listings, output
from undeterred.cli.listings import Format, Listing
from undeterred.cli.options import Csv, Json, Yes, confirm

if TYPE_CHECKING:
    from undeterred.catalog.entities.users import Users
    from undeterred.service.remote import RemoteUsers

app = typer.Typer(help="Who may use the server. Short form: u.", no_args_is_help=True)
token_app = typer.Typer(help="The tokens that users log in with.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The user.")]


class RoleName(str, enum.Enum):
    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"


@app.command()
def create(
    name: Name,
    role: Annotated[
        RoleName, typer.Option(help="A member can run code as the server's user.")
    ] = RoleName.MEMBER,
) -> None:
    """Add a user, and print their first token."""
    from undeterred.catalog.entities.users import Role

    with _users() as users:
        _show_token(name, users.create(name, Role(role.value)))


@app.command("ls", hidden=True)
@app.command("list")
def list_users(as_json: Json = False, as_csv: Csv = False) -> None:
    """List users. Short form: ls."""
    form = Format.chosen(as_json, as_csv)
    with _users() as users:
        records = [
            {"id": u.id, "name": u.name, "role": u.role.value, "created": listings.time(u.created)}
            for u in users.all()
        ]
    Listing(["id", "name", "role", "created"], records).show(form)


@app.command()
def set_role(
    name: Name, role: Annotated[RoleName, typer.Argument(metavar="ROLE", help="The new role.")]
) -> None:
    """Make a user a viewer, a member or an admin."""
    from undeterred.catalog.entities.users import Role

    with _users() as users:
        users.set_role(name, Role(role.value))
    output.say(f"User {name} has the role {role.value}.")


@app.command()
def delete(name: Name, yes: Yes = False) -> None:
    """Delete a user and their tokens. Their experiments stay."""
    confirm(f"Delete user {name}?", yes)
    with _users() as users:
        users.delete(name)
    output.say(f"Deleted user {name}")


@app.command()
def whoami(as_json: Json = False) -> None:
    """Show whom commands act as, and on which store."""
    from undeterred.service.access import caller
    from undeterred.system.home import Home

    home = Home.from_environment()
    name, _, role = caller(home)
    fields = {"name": name, "role": role.value, "store": home.url or str(home.root)}
    if as_json:
        output.print_json(fields)
    else:
        output.print_fields({key.capitalize(): value for key, value in fields.items()})


@token_app.command("create")
def create_token(
    name: Name, note: Annotated[str, typer.Option(help="What it is for.")] = ""
) -> None:
    """Print a new token for a user."""
    with _users() as users:
        _show_token(name, users.issue_token(name, note))


@token_app.command("ls", hidden=True)
@token_app.command("list")
def list_tokens(as_json: Json = False, as_csv: Csv = False) -> None:
    """List your tokens or, as an admin, everyone's. Short form: ls."""
    form = Format.chosen(as_json, as_csv)
    with _users() as users:
        records = [
            {"id": t.id, "user": t.user, "origin": t.origin.value, "note": t.note}
            | {"created": listings.time(t.created), "used": listings.time(t.used)}
            for t in users.tokens()
        ]
    Listing(["id", "user", "origin", "note", "created", "used"], records).show(form)


@token_app.command()
def revoke(token_id: Annotated[int, typer.Argument(metavar="ID", help="A token's id.")]) -> None:
    """End a token, and log out the browsers that used it."""
    with _users() as users:
        users.revoke_token(token_id)
    print(f"Revoked token {token_id}")


def _users() -> "contextlib.AbstractContextManager[Users | RemoteUsers]":
    from undeterred.service import access

    return access.users()


def _show_token(name: str, token: str) -> None:
    """Alone on standard output, for `UNDETERRED_TOKEN=$(undeterred token create NAME)`."""
    print(output.printable(f"This token of {name} is shown only once:"), file=sys.stderr)
    print(token)
