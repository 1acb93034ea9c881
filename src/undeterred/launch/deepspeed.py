"""Takes the DeepSpeed launcher's arguments, and starts the ranks for `torch.distributed`."""

import sys

from undeterred.launch._ranks import launch

NOTICE = "DeepSpeed's launcher is not used: the ranks are started for torch.distributed."
REFUSAL = "DeepSpeedTrial is not supported. Call DeepSpeed from a Core API script instead."


def main(argv: list[str]) -> int:
    if argv and argv[0].startswith("--trial"):
        sys.exit(REFUSAL)
    print(f"WARNING: {NOTICE}", file=sys.stderr)
    return launch(argv, {"USE_DEEPSPEED": "1"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
