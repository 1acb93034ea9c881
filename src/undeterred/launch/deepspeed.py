"""Takes the DeepSpeed launcher's arguments, and starts the ranks for `torch.distributed`."""

import sys

from undeterred.errors import UndeterredError
from undeterred.launch.entrypoint import LauncherArguments
from undeterred.launch.ranks import launch

NOTICE = "DeepSpeed's launcher is not used: the ranks are started for torch.distributed."
REFUSAL = "DeepSpeedTrial is not supported. Call DeepSpeed from a Core API script instead."


def main(argv: list[str]) -> int:
    if _names_a_trial(argv):
        sys.exit(REFUSAL)
    print(f"WARNING: {NOTICE}", file=sys.stderr)
    return launch(argv, {"USE_DEEPSPEED": "1"})


def _names_a_trial(argv: list[str]) -> bool:
    try:
        return LauncherArguments.parse(argv).trial_class is not None
    except UndeterredError:
        return False  # `launch` explains it.


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
