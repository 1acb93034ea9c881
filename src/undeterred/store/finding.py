"""Find trials by their hyperparameters and results."""

from undeterred.store.database import Database


class Finder:
    def __init__(self, database: Database) -> None:
        self._database = database
