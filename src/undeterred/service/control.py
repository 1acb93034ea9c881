"""Create experiments and steer them. Orchestration is slow to import, and reading needs none."""

from collections.abc import Iterator

from undeterred.catalog.store import Store
from undeterred.config.loading import Draft
from undeterred.errors import InvalidExperimentException
from undeterred.service.arguments import logger
from undeterred.service.host import Host, Proposal
from undeterred.storage.snapshot import Source


class Control:
    def __init__(self, store: Store, *, served: bool) -> None:
        self._store = store
        self._served = served

    def submit(
        self,
        proposal: Proposal,
        source: Source,
        code: Iterator[bytes],
        project_id: int | None = None,
        test_mode: bool = False,
    ) -> int:
        """Add a paused experiment, whose `code` is a tar file. `Host.inspect` has the warnings."""
        from undeterred.orchestration import executors
        from undeterred.orchestration.submitting import submit

        loaded = proposal.draft.load(proposal.template)
        if refusals := Host(served=self._served).judge(loaded, proposal, False).refusals:
            raise InvalidExperimentException("\n".join(refusals))
        return submit.add(
            self._store,
            loaded,
            source,
            code,
            slots=proposal.slots,
            project_id=project_id,
            test_mode=test_mode,
            executor=executors.chosen(proposal.executor),
        )

    def reproduce(self, trial_id: int) -> int:
        """Add a paused experiment that runs a trial again, and return its id."""
        from undeterred.orchestration.submitting import reproducing

        return reproducing.begin(self._store, trial_id, served=self._served, warn=logger.warning)

    def advance_reproduction(self, experiment_id: int) -> bool:
        """Apply the original's next continuation, and return whether there was one."""
        from undeterred.orchestration.submitting import reproducing

        return reproducing.advance(self._store, experiment_id)

    def activate(self, experiment_id: int) -> None:
        from undeterred.orchestration import control

        control.activate(self._store, experiment_id, served=self._served)

    def wait_for_pause(self, experiment_id: int) -> None:
        from undeterred.orchestration import control

        control.wait_for_pause(self._store, experiment_id)

    def pause(self, experiment_id: int) -> None:
        from undeterred.orchestration import control

        control.pause(self._store, experiment_id)

    def interrupt(self, experiment_id: int, force: bool) -> None:
        from undeterred.orchestration import control

        control.interrupt(self._store, experiment_id, is_impatient=force)

    def cancel(self, experiment_id: int) -> None:
        from undeterred.orchestration import control

        control.cancel(self._store, experiment_id)

    def kill(self, experiment_id: int) -> None:
        from undeterred.orchestration import control

        control.kill(self._store, experiment_id)

    def kill_trial(self, trial_id: int) -> None:
        from undeterred.orchestration import control

        control.kill_trial(self._store, trial_id)

    def configure(self, experiment_id: int, overrides: list[str]) -> None:
        from undeterred.orchestration import continuing

        continuing.configure(self._store, experiment_id, overrides)

    def reopen(self, experiment_id: int, overrides: list[str], replacement: Draft | None) -> None:
        from undeterred.orchestration import continuing

        continuing.reopen(
            self._store,
            experiment_id,
            overrides=overrides,
            replacement=replacement,
            served=self._served,
            warn=logger.warning,
        )

    def fork(self, trial_id: int, step: int | None, overrides: list[str]) -> int:
        """Add a paused experiment, and return the id of its trial."""
        from undeterred.orchestration.submitting import forking

        return forking.fork(
            self._store, trial_id, step, overrides, served=self._served, warn=logger.warning
        )
