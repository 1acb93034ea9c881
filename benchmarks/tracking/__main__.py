"""Logging, storing, reading and finding, against Trackio, MLflow, W&B and TensorBoard."""

import argparse

from benchmarks.support import offline
from benchmarks.tracking.measures import MEASURES, Effort


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="measure", help=", ".join(MEASURES))
    parser.add_argument("--quick", action="store_true", help="one round, a tenth of the work")
    options = parser.parse_args()
    for name in options.measures:
        if name not in MEASURES:
            parser.error(f"There is no measure {name!r}. Choose from {', '.join(MEASURES)}.")
    if not offline.command_prefix():
        parser.error("These peers run only in a network namespace, which needs `unshare`.")

    effort = Effort(rounds=1, divisor=10) if options.quick else Effort(rounds=3)
    for name in options.measures or MEASURES:
        MEASURES[name](effort)
        print(flush=True)


if __name__ == "__main__":
    main()
