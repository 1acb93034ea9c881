"""A linear model in NumPy, on the Core API, for one rank or several."""

import os

import numpy as np

from chaos.trials import witness
from undeterred import core

STEPS, VALIDATION_PERIOD, CHECKPOINT_PERIOD = 90, 10, 5
# The weights fill several pages, so that a disk can run out in the middle of them.
FEATURES = 2000
WEIGHTS_FILE = "weights.bin"


def train(context: core.Context) -> None:
    assert context.info is not None
    info, ranks = context.info, context.distributed
    weights, first = np.zeros(FEATURES), 1
    if info.latest_checkpoint:
        with context.checkpoint.restore_path(info.latest_checkpoint) as folder:
            weights = np.fromfile(folder / WEIGHTS_FILE)
            first = int((folder / "step").read_text()) + 1

    for step in range(first, STEPS + 1):
        witness.dawdle()
        inputs = np.random.default_rng([info.trial.trial_seed, step, ranks.rank]).random(FEATURES)
        error = float((inputs * (weights - 1)).mean())
        weights -= info.trial.hparams["rate"] * sum(ranks.allgather(error * inputs))
        if ranks.rank == 0:
            context.train.report_training_metrics(step, {"loss": error**2})
            witness.acknowledge("training", "loss", step, error**2)
            if step % VALIDATION_PERIOD == 0:
                loss = float(((weights - 1) ** 2).mean())
                context.train.report_validation_metrics(step, {"loss": loss, "batches": step})
                witness.acknowledge("validation", "loss", step, loss)
            if step % CHECKPOINT_PERIOD == 0:
                with context.checkpoint.store_path({"steps_completed": step}) as (folder, _):
                    (folder / WEIGHTS_FILE).write_bytes(weights.tobytes())
                    witness.dawdle()
                    (folder / "step").write_text(str(step))
        if step % CHECKPOINT_PERIOD == 0 and context.preempt.should_preempt():
            return


if __name__ == "__main__":
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    distributed = core.DistributedContext.from_torch_distributed() if is_launched else None
    with core.init(distributed=distributed) as opened:
        train(opened)
