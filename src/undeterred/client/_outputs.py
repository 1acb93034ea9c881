"""A trial's media and artifacts."""

from undeterred.store.home import Home


class OutputOwner:
    id: int
    _home: Home
