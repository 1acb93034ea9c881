"""Keep a trial on a cluster's node from opening a catalog that it cannot safely use."""

from pathlib import Path

from undeterred.errors import InvalidExperimentException
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.system.home import Home


def refuse_catalog_on_a_node(home: Home) -> None:
    """SQLite's locks hold within one host only, so opening it from a second would corrupt it."""
    refuse_spool_as_store(home)
    if _placed_in(home):
        raise InvalidExperimentException(
            "A trial on a cluster's node cannot open the store, as its catalog is in SQLite. "
            "Use the trial's context, or keep the catalog in PostgreSQL (UNDETERRED_DATABASE)."
        )


def refuse_spool_as_store(home: Home) -> None:
    """On a node that shares no disk, UNDETERRED_HOME holds only what is on its way to the store."""
    if (spec := _placed_in(home)) and spec.server:
        raise InvalidExperimentException(
            "A trial on a node that shares no disk with the store cannot open it. Use the trial's "
            "context, or reach a server by setting UNDETERRED_URL and UNDETERRED_TOKEN."
        )


def _placed_in(home: Home) -> AttemptSpec | None:
    spec = managed_spec()
    return spec if spec and spec.placement and Path(spec.home) == home.root else None
