"""Attempts of a managed trial, in this process and with no supervisor."""

import contextlib

import msgspec

from undeterred import client, core
from undeterred.journal.records import Outcome
from undeterred.tracking import scripts


@contextlib.contextmanager
def attempt(trial="only", source=None, judged=False, continued=False, **searcher):
    """Each with the same name resumes the one before. `source` is a checkpoint to start from."""
    config = {"searcher": {"name": "single", "smaller_is_better": True, **searcher}}
    spec = scripts.begin(config, external_experiment_id="all", external_trial_id=trial)
    spec = msgspec.structs.replace(spec, managed=True, is_judged=judged, is_continued=continued)
    if source:
        spec = msgspec.structs.replace(spec, latest_checkpoint=source, is_warm_start=True)
    spec.save()
    context = core.Context(
        spec, core.DummyDistributedContext(), tensorboard_mode=core.TensorboardMode.MANUAL
    )
    try:
        yield context
    finally:
        context.close()
        scripts.finish(spec, Outcome.COMPLETED)


def pause(context):
    context._attempt.link.spec.preemption_flag.touch()


def curve(trial_id, name, group="training"):
    series = client.get_trial(trial_id).series(name, group)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))


def points(trial_id):
    """Every reported value, with its group, step and name."""
    trial = client.get_trial(trial_id)
    return sorted(
        (group, report.steps_completed, *item)
        for group in ("training", "validation", "test")
        for report in trial.iter_metrics(group)
        for item in report.metrics.items()
    )


def checkpoints(trial_id):
    """By step."""
    listed = client.get_trial(trial_id).list_checkpoints()
    by_step = {checkpoint.metadata["steps_completed"]: checkpoint for checkpoint in listed}
    return dict(sorted(by_step.items()))
