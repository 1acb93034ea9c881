"""Workloads: the orders that a controller carries out, and answers once each."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from undeterred import check


@dataclass(frozen=True, init=False)
class Workload:
    """One order to a controller: to train, validate, save or stop.

    Args:
        kind: What to do.
        e_id: The experiment's id, kept as `experiment_id`.
        t_id: The trial's id, kept as `trial_id`.
        s_id: The number of the latest training workload, kept as `step_id`.
        num_batches: How many batches to train.
        total_batches_processed: How many have been trained before.
    """

    class Kind(enum.Enum):
        """What a workload orders."""

        RUN_STEP = 1
        COMPUTE_VALIDATION_METRICS = 2
        CHECKPOINT_MODEL = 3
        TERMINATE = 4

    kind: Kind
    experiment_id: int
    trial_id: int
    step_id: int
    num_batches: int
    total_batches_processed: int

    def __init__(
        self,
        kind: Kind,
        e_id: int,
        t_id: int,
        s_id: int,
        num_batches: int,
        total_batches_processed: int,
    ) -> None:
        vars(self).update(
            kind=kind,
            experiment_id=e_id,
            trial_id=t_id,
            step_id=s_id,
            num_batches=num_batches,
            total_batches_processed=total_batches_processed,
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Workload":
        """Build a workload from `data`, which holds its attributes, with the kind by name."""
        check.is_in(data["kind"], cls.Kind.__members__)
        return cls(
            cls.Kind[data["kind"]],
            data["experiment_id"],
            data["trial_id"],
            data["step_id"],
            data["num_batches"],
            data["total_batches_processed"],
        )


class Skipped:
    """The answer of a rank that is not the chief, or that has nothing to report."""


Metrics = dict[str, Any]
Response = Metrics | Skipped
ResponseFunc = Callable[[Response], None]
Args = list[Any]
Stream = Iterator[tuple[Workload, Args, ResponseFunc]]


def train_workload(
    step_id: int,
    exp_id: int = 1,
    trial_id: int = 1,
    num_batches: int = 1,
    total_batches_processed: int = 0,
) -> Workload:
    """Order `num_batches` more batches after `total_batches_processed`.

    This is the workload `step_id`, in the trial `trial_id` of the experiment `exp_id`.
    """
    kind = Workload.Kind.RUN_STEP
    return Workload(kind, exp_id, trial_id, step_id, num_batches, total_batches_processed)


def validation_workload(step_id: int = 1, exp_id: int = 1, trial_id: int = 1) -> Workload:
    """Order a validation after `step_id`, in the trial `trial_id` of the experiment `exp_id`."""
    return Workload(Workload.Kind.COMPUTE_VALIDATION_METRICS, exp_id, trial_id, step_id, 0, 0)


def checkpoint_workload(step_id: int = 1, exp_id: int = 1, trial_id: int = 1) -> Workload:
    """Order a checkpoint after `step_id`, in the trial `trial_id` of the experiment `exp_id`."""
    return Workload(Workload.Kind.CHECKPOINT_MODEL, exp_id, trial_id, step_id, 0, 0)


def terminate_workload(step_id: int = 1, exp_id: int = 1, trial_id: int = 1) -> Workload:
    """Order a stop after `step_id`, in the trial `trial_id` of the experiment `exp_id`."""
    return Workload(Workload.Kind.TERMINATE, exp_id, trial_id, step_id, 0, 0)


def ignore_workload_response(*_: Any) -> None:
    """A response function for tests that do not care about the answer."""


class WorkloadResponseInterceptor:
    """Sends a workload from a generator, with `yield from`, and keeps the answer."""

    def __init__(self) -> None:
        self._answers: list[Response] = []

    def send(self, workload: Workload, workload_args: Args) -> Stream:
        """Yield a `workload` with its `workload_args`."""
        self._answers = []
        yield workload, workload_args, self._keep

    def result(self) -> Response:
        """Return the answer to the workload that was sent last."""
        check.len_eq(self._answers, 1, "The workload has not been answered.")
        return self._answers[0]

    def metrics_result(self) -> Metrics:
        """Return that answer, which must not be `Skipped`."""
        answer = self.result()
        if isinstance(answer, Skipped):
            raise check.CheckFailedError("The workload was skipped.")
        return answer

    def _keep(self, response: Response) -> None:
        check.len_eq(self._answers, 0, "The workload was answered twice.")
        self._answers.append(response)
