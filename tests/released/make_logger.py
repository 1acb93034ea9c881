"""Write logger.pkl, a logger with its task and run. Run it with the code of commit efebe41."""

import pickle
from pathlib import Path

from undeterred import Run, Task

run = Run(7, None)
run.name = "mnist"
run.log({"loss": 1.0}, step=4)
logger = Task(7, "vision", "mnist", run).get_logger()
Path(__file__).with_name("logger.pkl").write_bytes(pickle.dumps((logger, logger._task), 4))
