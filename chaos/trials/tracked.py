"""A plain script that reports to a server: `python -m chaos.trials.tracked NAME`."""

import math
import sys

import undeterred
from chaos.trials import witness

CURVE = [math.exp(-step / 70) for step in range(200)]

if __name__ == "__main__":
    with undeterred.init("chaos", sys.argv[1], capture=False) as run:
        for step, loss in enumerate(CURVE):
            witness.dawdle()
            run.log({"loss": loss}, step=step)
            witness.acknowledge("training", "loss", step, loss, script=sys.argv[1])
