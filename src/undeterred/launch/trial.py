"""The program of one rank of a trial class: `python -m undeterred.launch.trial module:Class`."""

import logging
import os
import sys
from pathlib import Path

from undeterred import LOG_FORMAT
from undeterred.errors import StorageError
from undeterred.harness import pinning
from undeterred.harness.registration import stock_in
from undeterred.harness.runner import run_trial_class
from undeterred.journal.spec import managed_spec
from undeterred.link.base import open_link
from undeterred.system.importing import load_qualified
from undeterred.tracking.endings import ending


def main(argv: list[str]) -> int:
    spec = managed_spec()
    if spec is None:
        sys.exit("A trial class can be launched only as an experiment's entrypoint.")
    level = logging.DEBUG if spec.config["debug"] else logging.INFO
    logging.basicConfig(level=level, format=LOG_FORMAT)
    sys.path[0] = str(Path.cwd())
    pid = os.getpid()
    try:
        if spec.split_seed is not None:
            pinning.begin(spec.split_seed, spec.seed)
            pinning.seed_for_import()
        run_trial_class(load_qualified(argv[0]), spec, _stock_callbacks)
    except BaseException as error:
        if os.getpid() != pid:
            raise
        is_one_of_several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        ended = ending(error, int(os.environ["RANK"]) if is_one_of_several else None)
        if ended.error is None:
            raise
        # The supervisor logs the error that came first, and not each rank's echo of it.
        try:
            open_link(spec).append(ended)
        except StorageError:
            print(ended.error, file=sys.stderr)
        return 1
    return 0


def _stock_callbacks() -> dict[str, type]:
    from undeterred import callbacks

    return stock_in(callbacks)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
