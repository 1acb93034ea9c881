"""Runs a command as it is: on one machine, TensorFlow needs no `TF_CONFIG` and no port."""

import argparse
import os
import sys


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="determined.launch.tensorflow")
    parser.add_argument("--port", type=int, help="needed only across several machines")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    command = parser.parse_args(argv).command
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("a command is needed")
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
