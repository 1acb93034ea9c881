"""Where the `determined` shims are. `import determined` asks, so nothing slow is imported here."""

from pathlib import Path

SHIMS = Path(__file__).parent.parent / "compat" / "shims"
