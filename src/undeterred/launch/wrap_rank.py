"""Run a command, and tag each line of its output with a rank.

python3 -m determined.launch.wrap_rank RANK -- COMMAND...

RANK is a number, or the names of variables, joined by commas, of which the first one set has it.
"""

import os
import sys

from undeterred.launch.ranks import run_tagged


def main(argv: list[str]) -> int:
    # Determined's flag for what always happens here: lines go to this process's own streams.
    argv = argv[1:] if argv[:1] == ["--no-redirect-stdio"] else argv
    command = argv[2:] if argv[1:2] == ["--"] else argv[1:]
    if not command:
        sys.exit("Usage: wrap_rank RANK -- COMMAND...")
    values = (os.environ.get(name, name) for name in argv[0].split(","))
    rank = next((value for value in values if value.isdecimal()), None)
    if rank is None:
        sys.exit(f"{argv[0]} is neither a rank nor a variable that holds one.")
    failure, _ = run_tagged(command, [os.environ], first_rank=int(rank))
    return failure.shell_status if failure else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
