"""Allocations that are steps of a job which the user already holds. Nothing is submitted."""

import collections
import logging
import shlex
import subprocess
from collections.abc import Callable

from undeterred.errors import InvalidExperimentException, UndeterredError
from undeterred.orchestration.executors.provider import AllocationLost
from undeterred.orchestration.executors.slurm import commands, task
from undeterred.orchestration.executors.slurm.allocation import (
    Shape,
    Size,
    SlurmAllocation,
    SlurmContext,
    could_not_start,
)
from undeterred.system.disk import writing_to
from undeterred.system.processes import command_for

logger = logging.getLogger(__name__)

_FOR_NEW_JOBS = ("sbatch_args", "gpu_type", "warning_seconds", "max_jobs")
_DESCRIBE_NODE = 'echo "node $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"'

# For each node of one trial, the first of its slots to take, and how many it has.
_Place = dict[str, tuple[int, int]]


class Steps:
    """Shares out a job in overlapping steps, since the supervisor's own step may hold it all."""

    def __init__(self, context: SlurmContext, job_id: str) -> None:
        self._context = context
        self._srun = ["srun", f"--jobid={job_id}", "--overlap", *commands.FOR_EVERY_STEP]
        _warn_of_unused_keys(context, job_id)
        try:
            sizes = self._survey(job_id)
        except UndeterredError as error:
            raise UndeterredError(
                f"SLURM_JOB_ID is {job_id}, but no step can run in that job. Unset it to submit "
                f"new jobs. {error}"
            ) from error
        self._shape = shape = Shape.of(context.config, [*sizes.values()])
        slots = {name: size.gpus if shape.on_gpus else size.cores for name, size in sizes.items()}
        self._free = collections.deque(_places(slots, shape))
        self.capacity = len(self._free)
        if not self._free:
            kind = "GPUs" if shape.on_gpus else "CPUs"
            raise InvalidExperimentException(
                f"A trial needs {shape.nodes} x {shape.slots_per_node} {kind}, but the nodes of "
                f"Slurm job {job_id} have {', '.join(map(str, slots.values()))}."
            )

    def allocate(self) -> SlurmAllocation:
        place = self._free.popleft()
        return _Step(self._context, self._shape, self._srun, place, self._free.append)

    def _survey(self, job_id: str) -> dict[str, Size]:
        count = commands.output_of("squeue", f"--jobs={job_id}", "--noheader", "--format=%D")
        nodes = f"--nodes={count.split()[-1] if count.strip() else 1}"
        lines = commands.output_of(*self._srun, nodes, "sh", "-c", _DESCRIBE_NODE).splitlines()
        rows = sorted(line.split()[1:] for line in lines if line.startswith("node "))
        return {
            name: Size(int(cores), len({*",".join(gpus).split(",")} - {"", "NoDevFiles"}))
            for name, cores, *gpus in rows
        }


class _Step(SlurmAllocation):
    def __init__(
        self,
        context: SlurmContext,
        shape: Shape,
        srun: list[str],
        place: _Place,
        release_place: Callable[[_Place], None],
    ) -> None:
        super().__init__(context, shape)
        self._place = place
        self._release_place = release_place
        self._log = context.log_folder / f"step_{self._folder.name}.out"
        program = shlex.join(command_for(task.__name__, self._assignment(place)))
        script = "\n".join([*context.setup_lines, f"exec {program}"])
        nodes = [f"--nodes={len(place)}", f"--nodelist={','.join(place)}"]
        with writing_to(context.log_folder), self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*srun, *nodes, f"--job-name={context.job_name}", "bash", "-c", script],
                env=commands.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def waiting_for(self) -> str:
        return f"a job step on {', '.join(self._place)}"

    def release(self) -> None:
        super().release()
        self._release_place(self._place)

    def _exit_error(self) -> Exception | None:
        if not self._has_exited():
            return None
        subject = f"The job step on {', '.join(self._place)}"
        if self._has_started:
            return AllocationLost(f"{subject} has ended.")
        return could_not_start(subject, [self._log])

    def _has_exited(self) -> bool:
        return self._process.poll() is not None

    def _cancel(self) -> None:
        self._process.terminate()  # srun then kills its step.
        self._process.wait()


def _places(slots: dict[str, int], shape: Shape) -> list[_Place]:
    """Place as many trials as fit, each on the nodes that have the most slots left."""
    each, left = max(shape.slots_per_node, 1), collections.Counter(slots)
    places: list[_Place] = []
    while True:
        nodes = [name for name, count in left.most_common(shape.nodes) if count >= each]
        if len(nodes) < shape.nodes:
            return places
        places.append({name: (slots[name] - left[name], slots[name]) for name in nodes})
        left.subtract(dict.fromkeys(nodes, each))


def _warn_of_unused_keys(context: SlurmContext, job_id: str) -> None:
    changed = context.config.slurm.model_dump(exclude_defaults=True)
    keys = [f"slurm.{key}" for key in _FOR_NEW_JOBS if key in changed]
    if context.config.resources.resource_pool:
        keys.append("resources.resource_pool")
    if keys:
        logger.warning(
            "Trials run in Slurm job %s, so this is ignored: %s", job_id, ", ".join(keys)
        )
