"""Start a small program of our own from inside a user's process."""

import sys
from pathlib import Path


def command_for(module: str, *arguments: str) -> list[str]:
    """Calls the module's `main`, whatever the working folder holds and however we were found."""
    program = f"import sys; sys.path[0] = {str(Path(__file__).parents[1])!r}; "
    program += f"from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", program, *arguments]
