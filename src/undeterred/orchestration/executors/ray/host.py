"""What runs on a node."""

import os
import signal
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from undeterred.orchestration.executors.agent import Agent
from undeterred.system import gpus

_STEP_SECONDS = 1.0
# Ray sets these in a worker, which would leave a trial one thread and Ray's own debugger.
_SET_BY_RAY = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT")


class Host:
    """An actor around an agent. Ray calls it from several threads, and the agent works in one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, initializer=_unblock_signals)

    def start(
        self,
        address: str,
        gpu_ids: list[str],
        slots: int,
        cores: int,
        variables: Mapping[str, str | None],
    ) -> None:
        own = {**dict.fromkeys(_SET_BY_RAY), "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}
        for name, value in {**variables, **own}.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        # Ray numbers GPUs as the driver does and CUDA may not, but a UUID means the same to all.
        uuids = gpus.visible()
        names = uuids if len(uuids) == len(gpu_ids) else gpu_ids
        self._agent = self._thread.submit(Agent, address, names, slots, cores).result()

    def take(self, message: bytes) -> None:
        self._agent.take(message)

    def step(self) -> list[bytes]:
        return self._thread.submit(self._agent.step, _STEP_SECONDS).result()

    def give_notice(self) -> None:
        self._agent.give_notice()

    def close(self) -> None:
        self._thread.submit(self._agent.close).result()


def _unblock_signals() -> None:
    """Ray's processes block SIGINT, and a trial would inherit that."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
