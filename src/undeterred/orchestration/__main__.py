"""A detached supervisor: `python -m undeterred.orchestration EXPERIMENT_ID`."""

import sys

from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.supervisor import supervise


class _ToLogFile(Observer):
    def notice(self, text: str) -> None:
        print(text, flush=True)


if __name__ == "__main__":
    try:
        supervise(Store(), int(sys.argv[1]), _ToLogFile())
    except UndeterredError as error:
        sys.exit(str(error))
