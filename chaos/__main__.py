"""Break searches on purpose, and check that nothing was lost."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos import disk, processes
from chaos.campaign import Campaign
from chaos.faults import FAULTS
from chaos.scenarios import SCENARIOS

_NO_DISK = (
    "No small disk can be made here to fill: that takes `unshare` and Linux user namespaces. "
    "Give --without-full-disk to go on with the other faults."
)


def main() -> int:
    options = _options()
    if sys.platform != "linux":
        sys.exit("The chaos command needs Linux, to keep track of the processes that it orphans.")
    if not options.without_full_disk:
        if not disk.can_be_made():
            sys.exit(_NO_DISK)
        disk.enter_namespace()
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it ends what it started.

    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")).resolve(), time.monotonic()
    print(f"Seed {options.seed}, in {folder}", flush=True)
    has_disk = not options.without_full_disk
    campaign = Campaign(folder, options.seed, options.seconds, has_disk=has_disk)
    try:
        campaign.run(options.scenarios, options.faults)
    except KeyboardInterrupt:
        campaign.violations.append("It was interrupted, so its last search was not judged.")

    landed = {kind: campaign.landed[kind] for kind in FAULTS} | {"all": campaign.landed.total()}
    _print_table("Faults that landed", landed)
    _print_table("Checked", campaign.checked)
    if not has_disk:
        print("\nNo disk was filled, as --without-full-disk asks.")
    print(f"\n{len(campaign.violations)} violations in {time.monotonic() - began:.0f} s.")
    if campaign.violations:
        print(*campaign.violations, f"The evidence is in {folder}.", sep="\n")
        return 1
    if not options.keep:
        shutil.rmtree(folder)
    return 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=_count, required=True)
    add("--faults", type=_count, default=200, help="how many must land (default: 200)")
    add("--seconds", type=_count, default=3600, help="fail if it takes longer (default: 3600)")
    add("--scenarios", nargs="+", choices=SCENARIOS, default=[*SCENARIOS], help="default: all")
    add("--without-full-disk", action="store_true", help="where no tmpfs can be mounted")
    add("--keep", action="store_true", help="keep the stores and logs even if all is well")
    return parser.parse_args()


def _count(written: str) -> int:
    if not written.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 up, not {written!r}")
    return int(written)


def _print_table(title: str, counts: dict[str, int]) -> None:
    print(f"\n{title}")
    for name, count in counts.items():
        print(f"  {name:<34}{count:>8,}")


if __name__ == "__main__":
    sys.exit(main())
