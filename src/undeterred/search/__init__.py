"""Choose which trials run and which stop: events in, actions out, with no I/O and no clock."""

from undeterred.search._messages import Action, Create, Event, Exited, Stop, TrialExit, Validated
from undeterred.search._preview import Preview, preview
from undeterred.search._sampling import sample, trial_seed
from undeterred.search._search import Search
from undeterred.search._searcher import SearchContext, Searcher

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
