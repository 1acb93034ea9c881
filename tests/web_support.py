"""What the store behind the pages' tests holds. See `web/conftest.py`."""

# Were it ever read as HTML, the missing image would be a console error.
HTML = "<img src=x onerror=alert(1)><b>bold</b>"
SECRET = "a-secret-that-no-page-shows"
BASES = [0.5, 0.7, 0.9]

SEARCH = {
    "name": f"search {HTML}",
    "project": "tuning",
    "labels": ["grid", HTML],
    "environment": {"environment_variables": [f"API_TOKEN={SECRET}"]},
    "hyperparameters": {
        "metrics_base": {"type": "categorical", "vals": BASES},
        "note": {"type": "categorical", "vals": ["=1+1", HTML]},
    },
    "searcher": {"name": "grid", "max_length": {"batches": 40}},
    "scheduling_unit": 10,
    "min_validation_period": {"batches": 10},
}

TRACKED_SCRIPT = f"""
import numpy as np

import undeterred

HTML = {HTML!r}
hparams = {{"lr": 0.01, "note": HTML, "optimizer": {{"name": "sgd"}}}}
with undeterred.init(project="vision", name=f"run {{HTML}}", tags=[HTML], hparams=hparams) as run:
    for step in range(300):
        loss = float("nan") if step == 150 else 1 / (step + 1)
        norms = {{"norm/gradient": step % 7, "norm/weights": step}}
        run.log({{"loss": loss, **norms, HTML: 1}}, step=step)
    for step in (100, 200):
        run.log({{"loss": 10 / step, "accuracy": step / 250}}, step=step, group="validation")
        run.log_image("samples", "worst", np.full((8, 8), step / 200), step=step)
    run.log_histogram("weights", "all", np.arange(100.0), step=200)
    run.log_table("errors", "validation", [{{"id": 7, "text": HTML}}], step=200)
    run.log_confusion_matrix("confusion", "all", [[5, 1], [2, 4]], labels=["a", HTML], step=200)
    figure = {{"data": [{{"type": "scatter", "x": [1, 2], "y": [3, 4]}}], "layout": {{}}}}
    run.log_figure("embedding", "all", figure, step=200)
    run.log_split("train", [0, 1, 2, 3])
    run.log_split("validation", [3, 4])
    run.log_artifact("vocab", {{"a": 1}}, metadata={{"version": 2}})
    run.log_text(f"warm-up done {{HTML}}")
"""
