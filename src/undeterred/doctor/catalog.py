"""Report the catalog's broken references and damaged series."""

from collections.abc import Iterator

from undeterred.catalog import checks
from undeterred.catalog.database.base import Database
from undeterred.doctor.findings import Finding, Progress


def broken_references(database: Database) -> list[Finding]:
    with database.reading() as connection:
        return [
            Finding(
                "catalog",
                f"The catalog's {table} refer to {target} that it does not have, in {count:,} of "
                "their rows.",
            )
            for table, target, count in checks.broken_references(connection)
        ]


def damaged_series(database: Database, progress: Progress) -> Iterator[Finding]:
    """Check a trial at a time, so that no view of the catalog is held for long."""
    with database.reading() as connection:
        trial_ids = checks.trial_ids(connection)
    for trial_id in progress(trial_ids, "Series"):
        with database.reading() as connection:
            damaged = checks.damaged_chunks(connection, trial_id)
        for row in damaged:
            yield Finding(
                "series",
                f"The points of {row.group}/{row.name} in trial {trial_id} are damaged, from "
                f"step {row.min_step} to {row.max_step}.",
            )
