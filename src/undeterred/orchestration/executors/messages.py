"""The commands that a supervisor sends to a node, and the events that come back."""

from typing import Any

import msgspec

from undeterred.catalog.rows import ExperimentRow
from undeterred.journal.records import Scalars
from undeterred.journal.spec import AttemptSpec
from undeterred.launch.exits import Exit
from undeterred.system import packing
from undeterred.system.processes import Process
from undeterred.system.secrets import Secrets


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Start(_Message, frozen=True):
    spec: AttemptSpec
    experiment: ExperimentRow
    trial_uuid: str
    # How long the trial has existed, from which the steps of its resource use count on.
    age_seconds: int
    # For a node that cannot read the store's own credentials.
    variables: dict[str, str] = {}
    secrets: Secrets = Secrets()

    def with_spec(self, spec: AttemptSpec) -> "Start":
        return msgspec.structs.replace(self, spec=spec)


class Preempt(_Message, frozen=True):
    """Have the trial checkpoint and exit."""


class Terminate(_Message, frozen=True):
    """Send SIGTERM to a script that does not ask whether it should stop."""


class Kill(_Message, frozen=True):
    pass


class Ready(_Message, frozen=True):
    """An agent has nothing to do. It says so when it starts, and after each attempt."""

    address: str
    slots: int
    gpus: list[str]
    cores: int
    free_ports: tuple[int, int]


class Started(_Message, frozen=True):
    processes: list[Process]
    machine: dict[str, Any]


class Prepared(_Message, frozen=True):
    """The attempt is past its startup hook, if it has one."""

    packages: dict[str, str]


class Printed(_Message, frozen=True):
    """The trial printed lines. `rank` is None if the node started only one process."""

    rank: int | None
    stream: str
    lines: list[str]


class Noted(_Message, frozen=True):
    """The trial has left these notes, as `journal.notes` describes them."""

    notes: dict[str, bytes]


class Measured(_Message, frozen=True):
    use: Scalars


class Draining(_Message, frozen=True):
    """The node will soon be taken away."""


class Finished(_Message, frozen=True):
    """The attempt's processes have gone, and all that they recorded has reached the store."""

    # Of the processes that ended by themselves, in the order they did.
    exits: list[Exit] = []
    # Why it could not start on its node.
    refusal: str | None = None
    # What became of the node, if that is why it ended.
    loss: str | None = None


Command = Start | Preempt | Terminate | Kill
Event = Started | Prepared | Printed | Noted | Measured | Draining | Finished

encode = packing.encode
decode_command = msgspec.msgpack.Decoder(Command, ext_hook=packing.from_extension).decode
decode_report = msgspec.msgpack.Decoder(Event | Ready, ext_hook=packing.from_extension).decode
