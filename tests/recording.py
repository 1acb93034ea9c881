"""Make results to read back, through the same parts that a script writes with."""

from support import local_store

from undeterred import core
from undeterred.catalog.runs import scripts


def open_trial(
    *, experiment=None, trial=None, smaller_is_better=True, hparams=None, snapshot=None, **config
):
    """A context whose search metric is `score`. Those that name one `experiment` share it."""
    searcher = {"metric": "score", "smaller_is_better": smaller_is_better}
    spec = scripts.begin(
        local_store(),
        {"name": "test", "searcher": searcher, **config},
        hparams or {},
        snapshot=snapshot,
        external_experiment_id=experiment,
        external_trial_id=trial,
    )
    return core.Context(spec, core.DistributedContext.alone())


def save(context, step, files=None):
    with context.checkpoint.store_path({"steps_completed": step}) as (folder, uuid):
        for name, text in (files or {"weights": f"step {step}"}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
    return uuid


def record_scores(scores, **options):
    """A trial with a checkpoint at steps 1, 2, ..., validated unless its score is None."""
    with open_trial(**options) as context:
        for step, score in enumerate(scores, start=1):
            if score is not None:
                context.train.report_validation_metrics(step, {"score": score, "age": step})
            save(context, step)
    return context.run.id


def saved_steps(trial_id):
    """The steps of a trial's checkpoints, having checked that the disk agrees with the catalog."""
    store = local_store()
    store.refresh()
    on_disk = {path.name for path in store.home.locate("checkpoints").glob("*")}
    listed = [c for e in store.catalog.experiments() for c in store.checkpoints.of_experiment(e.id)]
    assert on_disk == {checkpoint.uuid for checkpoint in listed}
    return [checkpoint.step for checkpoint in listed if checkpoint.trial_id == trial_id]


def uuid_at(trial_id, step):
    store = local_store()
    store.refresh()
    return next(row.uuid for row in store.checkpoints.of_trial(trial_id) if row.step == step)
