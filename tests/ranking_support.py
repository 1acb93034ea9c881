"""One search whose trials tie, for every face that names a best trial."""

import contextlib
import math
import uuid

from support import local_store

from undeterred import core
from undeterred.catalog.runs import scripts

# Each trial's losses at steps 1, 2, ..., in the order of their ids. None is no validation.
LOSSES = [
    [math.nan, -math.inf],
    [0.5, 0.25, 0.25, 0.75],  # It fails afterwards.
    [None],
    [0.25],
    [0.5, math.nan],
    [0.25, 0.5],
]
# Places in that list, best first, and the step of each one's best checkpoint.
RANKING = [(1, 2), (3, 1), (5, 1), (4, 1), (0, 2), (2, 1)]


def record_ties(smaller_is_better, losses=LOSSES):
    """Return the experiment's id and its trials'. The later a trial, the sooner it reports."""
    searcher = {"metric": "score", "smaller_is_better": smaller_is_better}
    name, sign = f"ties-{uuid.uuid4().hex}", 1 if smaller_is_better else -1
    specs = [
        scripts.begin(
            local_store(),
            {"name": name, "searcher": searcher},
            {"place": place},
            external_experiment_id=name,
            external_trial_id=str(place),
        )
        for place in range(len(losses))
    ]
    for place, spec in reversed(list(enumerate(specs))):
        alone = core.DistributedContext.alone()
        with contextlib.suppress(ZeroDivisionError), core.Context(spec, alone) as context:
            for step, loss in enumerate(losses[place], start=1):
                if loss is not None:
                    context.train.report_validation_metrics(step, {"score": sign * loss})
                with context.checkpoint.store_path({"steps_completed": step}):
                    pass
            if place == 1:
                raise ZeroDivisionError
    return specs[0].experiment_id, [spec.trial_id for spec in specs]
