"""The shape that a config from another host or tool must have, to be taken into the catalog."""

import msgspec


class _Searcher(msgspec.Struct):
    metric: str | None = None
    smaller_is_better: bool = True


class ListedKeys(msgspec.Struct, kw_only=True):
    """The keys of a foreign config that go into columns, where a wrong type breaks listings."""

    name: str | None = None
    description: str | None = None
    labels: list[str] | None = None
    searcher: _Searcher | None = None
