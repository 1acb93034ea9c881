"""Questions about the machine that holds a store, and its site file. They need no store."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from undeterred.config import LoadedConfig, masked
from undeterred.config.loading import Draft
from undeterred.config.secrets import as_stored, secrets_of
from undeterred.system.secrets import Secrets


class Proposal(msgspec.Struct, frozen=True):
    """An experiment to inspect or submit.

    `origin` is the code's folder on the user's machine, from which relative paths are read.
    """

    draft: Draft
    template: str | None
    origin: str
    slots: Annotated[int, msgspec.Meta(ge=1, le=2**16)] | None = None
    # None for the site's.
    executor: str | None = None


class Inspection(msgspec.Struct, frozen=True):
    """What a host found in a proposal.

    `linked` stays out of the code's snapshot, and `secrets` out of its provenance.
    """

    config: dict[str, Any]
    refusals: list[str]
    warnings: list[str]
    linked: list[str]
    secrets: list[str]


class Host:
    def __init__(self, *, served: bool = False) -> None:
        self._served = served

    def slots(self) -> list[dict[str, Any]]:
        """Who holds each slot, and who is waiting."""
        from undeterred.orchestration.host.machine import Machine

        return Machine.detect().occupancy()

    def resolve(self, draft: Draft) -> dict[str, Any]:
        """A config with the site's defaults, and then the built-in ones."""
        return _shown(draft.load())

    def inspect(self, proposal: Proposal, with_callbacks: bool = False) -> Inspection:
        """What stands between a config and running it. Checking callbacks may import PyTorch."""
        return self.judge(proposal.draft.load(proposal.template), proposal, with_callbacks)

    def judge(self, loaded: LoadedConfig, proposal: Proposal, with_callbacks: bool) -> Inspection:
        from undeterred.orchestration import executors
        from undeterred.orchestration.host.machine import Machine
        from undeterred.orchestration.host.paths import Paths
        from undeterred.orchestration.submitting import preflight

        origin = Path(proposal.origin)
        found = preflight.inspect(
            loaded,
            origin,
            proposal.slots,
            Machine.detect(),
            executor=executors.chosen(proposal.executor),
            served=self._served,
        )
        if with_callbacks:
            found.refusals += preflight.callback_mistakes(loaded, origin)
        linked = Paths.of(loaded.config, origin).link_names
        secrets = sorted(secrets_of(proposal.draft.tree.plain()))  # And none of the site's.
        return Inspection(_shown(loaded), found.refusals, found.warnings, linked, secrets)


def _shown(loaded: LoadedConfig) -> dict[str, Any]:
    """The resolved config without its secrets, of which different ones stay different."""
    config = as_stored(loaded.config.resolved())
    return dict(Secrets().adding(config, masked(config)).hidden(config))
