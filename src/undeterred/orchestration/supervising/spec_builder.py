"""Build the command that starts an attempt, wherever it runs."""

import time
from collections.abc import Callable

from undeterred.catalog.rows import AttemptRow, ExperimentRow, TrialRow
from undeterred.catalog.runs import seeds
from undeterred.catalog.runs.reproductions import reproduction_in
from undeterred.config import ExperimentConfig
from undeterred.journal.spec import AttemptSpec
from undeterred.launch import environment
from undeterred.launch.entrypoint import Entrypoint
from undeterred.launch.layer import STARTUP_HOOK
from undeterred.orchestration.executors.base import Reservation
from undeterred.orchestration.executors.messages import Start
from undeterred.orchestration.supervising.entry_code import EntryCode
from undeterred.search import Search
from undeterred.storage import snapshot
from undeterred.system.home import Home
from undeterred.system.secrets import Secrets


class SpecBuilder:
    """Builds the spec of each of one experiment's attempts."""

    def __init__(
        self,
        home: Home,
        experiment: ExperimentRow,
        config: ExperimentConfig,
        search: Search,
        supervisor_socket: str,
        secrets: Callable[[], Secrets] = Secrets,
    ) -> None:
        assert config.entrypoint is not None
        assert experiment.snapshot is not None
        self._home = home
        self._secrets = secrets  # A searcher may add to them.
        self._experiment = experiment
        self._environment = config.environment
        self._supervisor_socket = supervisor_socket
        self.runs_a_class = Entrypoint.parse(config.entrypoint).trial_class is not None
        self.code = EntryCode(home, experiment.snapshot, config.entrypoint)
        self.log_policies = config.log_policies
        has_hook = any(snapshot.read(home, experiment.snapshot, STARTUP_HOOK.__eq__))
        self.needs_preparing = has_hook or config.environment.python is not None
        self._reproduction = reproduction_in(experiment)
        self._seeds = seeds.of(experiment)
        self._is_judged = search.stops_trials
        # ASHA's older form validated at the rungs unasked, and with no period nothing else would.
        is_older_form = "time_metric" not in experiment.written_config["searcher"]
        self._milestones = (
            [*search.milestones] if is_older_form or not config.min_validation_period.value else []
        )

    def threads(self, reservation: Reservation) -> int:
        configured = self._environment.variables("cuda" if reservation.on_gpus else "cpu")
        asked = environment.for_experiment(self._home.root, configured).get("OMP_NUM_THREADS", "")
        return int(asked) if asked.isdecimal() else reservation.threads

    def command(self, trial: TrialRow, attempt: AttemptRow, reservation: Reservation) -> Start:
        experiment, checkpoint = self._experiment, attempt.checkpoint_uuid
        spec = AttemptSpec(
            home=str(self._home.root),
            experiment_id=experiment.id,
            experiment_uuid=experiment.uuid,
            trial_id=trial.id,
            uuid=attempt.uuid,
            number=attempt.number,
            managed=True,
            seed=trial.seed,
            split_seed=self._seeds.split,
            build_seed=self._seeds.build,
            hparams=trial.hparams,
            config=experiment.config,
            written_config={} if experiment.test_mode else experiment.written_config,
            snapshot=experiment.snapshot,
            storage=experiment.storage,
            latest_checkpoint=checkpoint or experiment.source_checkpoint,
            steps_completed=attempt.resumed_step or 0,
            slots=list(range(reservation.slots)),
            threads=trial.threads or self.threads(reservation),
            supervisor_socket=self._supervisor_socket,
            is_judged=self._is_judged,
            milestones=self._milestones,
            is_continued=checkpoint is not None and checkpoint == trial.continued_from,
            is_warm_start=checkpoint is None and experiment.source_checkpoint is not None,
            test_mode=experiment.test_mode,
            is_reproduction=self._reproduction is not None,
            stop_after=self._reproduction.stop_after if self._reproduction else None,
        )
        age = 0 if attempt.number == 1 else round(time.time() - trial.created)
        return Start(spec, experiment, trial.uuid, age, secrets=self._secrets())
