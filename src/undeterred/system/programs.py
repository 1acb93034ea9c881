"""Start a small program of our own from inside a user's process."""

import sys
from pathlib import Path


def command_for(module: str, *arguments: str) -> list[str]:
    """Return a command that calls `module.main` in this copy of Undeterred, from any folder."""
    program = f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
    program += f"from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", program, *arguments]
