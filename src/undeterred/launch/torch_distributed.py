"""Run a command, or a trial class, once for each slot, with the variables that torchrun sets.

python3 -m determined.launch.torch_distributed [OPTIONS --] (COMMAND... | --trial module:Class)
"""

import sys

from undeterred.launch.ranks import launch


def main(argv: list[str]) -> int:
    return launch(argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
