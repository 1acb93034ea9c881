"""Import a tracker, open a run, and note when that was done."""

import importlib
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    module, name, stamp = sys.argv[1:]
    with importlib.import_module(module).opened(name) as log:
        Path(stamp).write_text(str(time.monotonic()))
        log({"loss": 1.0}, 0)
