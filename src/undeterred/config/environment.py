"""A trial's surroundings: its variables, its Slurm jobs, and the container settings."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter

from undeterred.config.problems import quoted
from undeterred.config.section import (
    WHOLE,
    Count,
    Flag,
    Ignored,
    PositiveCount,
    Section,
    Text,
    either,
)

Device = Literal["cpu", "cuda", "rocm"]


def _check_assignment(written: str) -> str:
    name, equals, _ = written.partition("=")
    if not equals or name.split() != [name] or "\0" in written:
        raise ValueError("must have the form NAME=value, with no space in or after the name")
    return written


_Assignment = Annotated[
    str, Field(json_schema_extra={"pattern": r"^[^=\s]+="}), AfterValidator(_check_assignment)
]
_ASSIGNMENTS = TypeAdapter(list[_Assignment])


class DeviceVariables(Section):
    """NAME=value lists for each kind of slot."""

    cpu: list[_Assignment] = Field([], description="For trials on CPU cores.")
    cuda: list[_Assignment] = Field([], description="For trials on NVIDIA GPUs.")
    rocm: list[_Assignment] = Field([], description="For trials on AMD GPUs.")
    gpu: list[_Assignment] = Field([], description="The older name of cuda.")


def _read_variables(written: Any) -> Any:
    if isinstance(written, list):
        shared = _ASSIGNMENTS.validate_python(written)
        return DeviceVariables(cpu=shared, cuda=shared, rocm=shared)
    if not isinstance(written, dict | DeviceVariables):
        raise ValueError(f"must be a list of NAME=value, not {quoted(written)}")
    return written


class RegistryAuth(Section):
    """The login for a container registry."""

    username: str | None = None
    password: str | None = None
    auth: str | None = None
    email: str | None = None
    serveraddress: str | None = None
    identitytoken: str | None = None
    registrytoken: str | None = None


class Environment(Section):
    """What a trial's processes start with."""

    environment_variables: Annotated[
        DeviceVariables,
        BeforeValidator(
            _read_variables, json_schema_input_type=list[_Assignment] | DeviceVariables
        ),
    ] = Field(
        default_factory=DeviceVariables,
        description="A list of NAME=value, or such lists under cpu, cuda and rocm.",
    )
    python: Text | None = Field(
        None, description="The interpreter, venv or conda environment that trials run in."
    )
    image: Annotated[
        str | dict[Literal[Device, "gpu"], str | None] | None,
        either("an image's name, or names under cpu, cuda and rocm"),
        Ignored.CONTAINER,
    ] = None
    force_pull_image: Annotated[Flag, Ignored.CONTAINER] = False
    registry_auth: Annotated[RegistryAuth | None, Ignored.CONTAINER] = Field(None, repr=False)
    pod_spec: Annotated[dict[str, JsonValue] | None, Ignored.CONTAINER] = None
    ports: Annotated[dict[str, Count], Ignored.CONTAINER] = Field({})
    proxy_ports: Annotated[list[dict[str, JsonValue]], Ignored.CONTAINER] = Field([])
    add_capabilities: Annotated[list[str], Ignored.CONTAINER] = Field([])
    drop_capabilities: Annotated[list[str], Ignored.CONTAINER] = Field([])

    def variables(self, device: Device) -> dict[str, str]:
        """The variables for a trial on this kind of slot. A later assignment wins."""
        lists = self.environment_variables
        assignments = {"cpu": lists.cpu, "cuda": lists.gpu + lists.cuda, "rocm": lists.rocm}
        return dict(assignment.split("=", 1) for assignment in assignments[device])


class BindMount(Section):
    """A folder of the host, shown at another path."""

    host_path: Text = Field(description="The folder on the host.")
    container_path: Text = Field(description="Where the trial expects it.")
    read_only: Flag = Field(False, description="Whether the trial may only read it.")
    propagation: Annotated[str, Ignored.CONTAINER] = "rprivate"


class Slurm(Section):
    """How `--executor slurm` asks for jobs."""

    slots_per_node: PositiveCount | None = Field(None, description="Slots to ask of each node.")
    gpu_type: str | None = Field(None, description="The kind of GPU to ask for.")
    sbatch_args: list[str] = Field([], description="Further options for sbatch, one in each item.")
    setup: list[str] = Field([], description="Lines of bash to run first, such as module load.")
    slot_type: Literal["cuda", "cpu"] | None = Field(
        None, description="What a slot is. If absent, a GPU where the partition has any."
    )
    warning_seconds: Annotated[int, Field(ge=1, le=65535), WHOLE] = Field(
        120, description="How long before a job's time limit its trial is asked to checkpoint."
    )
    max_jobs: PositiveCount = Field(16, description="The most jobs that wait or run at once.")


class Pbs(Section):
    """Options for a PBS cluster."""

    slots_per_node: PositiveCount | None = Field(None, description="Slots to ask of each node.")
    pbsbatch_args: list[str] = Field([], description="Further arguments for qsub.")
