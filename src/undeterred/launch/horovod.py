"""Takes the Horovod launcher's arguments, and starts the ranks for `torch.distributed`."""

import sys

from undeterred.launch.ranks import launch

NOTICE = "Horovod is not used: the ranks are started for torch.distributed."


def main(argv: list[str]) -> int:
    print(f"WARNING: {NOTICE}", file=sys.stderr)
    return launch(argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
