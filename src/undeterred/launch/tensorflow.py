"""Run a command once on each node, with a `TF_CONFIG` where the trial spans several."""

import argparse
import json
import os
import sys

from undeterred.journal.spec import managed_spec


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="determined.launch.tensorflow")
    parser.add_argument("--port", type=int, help="needed only across several machines")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args(argv)
    command = arguments.command
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("a command is needed")
    spec = managed_spec()
    if spec and spec.placement and len(spec.placement.addresses) > 1:
        port = arguments.port or spec.placement.ports[0]
        workers = [f"{address}:{port}" for address in spec.placement.addresses]
        task = {"type": "worker", "index": spec.placement.node}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
