"""Choose which trials run and which stop: events in, actions out, with no I/O and no clock."""

from undeterred.search._plan import Preview, preview
from undeterred.search._search import Search
from undeterred.search._searcher import (
    Action,
    Create,
    Event,
    Exited,
    SearchContext,
    Searcher,
    Stop,
    TrialExit,
    Validated,
)
from undeterred.search._space import sample, trial_seed

__all__ = [
    "Action",
    "Create",
    "Event",
    "Exited",
    "Preview",
    "Search",
    "SearchContext",
    "Searcher",
    "Stop",
    "TrialExit",
    "Validated",
    "preview",
    "sample",
    "trial_seed",
]
