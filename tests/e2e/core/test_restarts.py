"""Real scripts and trial classes that are killed, with a wall clock that runs backwards."""

from undeterred import client

FALLING_CLOCK = """
import itertools, time
start, ticks = time.time(), itertools.count()
time.time = lambda: start - next(ticks)
"""


def points(name, group=None):
    series = client.get_trial(1).series(name, group)
    return list(zip(series.step.tolist(), series.value.tolist(), strict=True))


def test_a_script_with_units_of_its_own_is_killed_three_times(project):
    project.write("clock.py", FALLING_CLOCK)
    project.write(
        "train.py",
        """
        import clock, multiprocessing, os
        import undeterred

        def from_a_child(batch):
            context.run.log({"by_child": batch}, step=batch * 4096, group="tokens")

        with undeterred.core.init() as context:
            latest, attempt = context.info.latest_checkpoint, context.info.trial._trial_run_id
            done = context.checkpoint.get_metadata(latest)["steps_completed"] if latest else 0
            for epoch in range(done + 1, 5):
                for batch in range(3 * epoch - 2, 3 * epoch + 1):
                    context.run.log({"by_default": batch})
                    child = multiprocessing.get_context("fork").Process(
                        target=from_a_child, args=[batch]
                    )
                    child.start()
                    child.join()
                    context.train.report_training_metrics(batch, {"loss": batch})
                    if (attempt, batch) in [(1, 2), (2, 8)]:
                        os.kill(os.getpid(), 9)
                with context.checkpoint.store_path({"steps_completed": epoch}):
                    pass
                context.run.log({"validation_error": -epoch}, group="validation")
                context.run.log_histogram("weights", "all", [epoch])
                if (attempt, epoch) == (3, 3):
                    os.kill(os.getpid(), 9)
        """,
    )
    project.run(entrypoint="python3 train.py", max_restarts=3)
    batches, trial = range(1, 13), client.get_trial(1)
    assert points("by_default") == [(batch - 1, batch) for batch in batches]
    assert points("by_child") == [(batch * 4096, batch) for batch in batches]
    assert points("loss") == [(batch, batch) for batch in batches]
    assert points("validation_error") == [(epoch - 1, -epoch) for epoch in range(1, 5)]
    assert [item.step for item in trial.list_media()] == [0, 1, 2, 3]
    assert len(trial.list_checkpoints()) == 4
    assert len(trial.series("loss", superseded=True)) == 12 + 2 + 2


def test_a_trial_class_is_killed_while_it_trains_beside_a_save(project):
    project.write("clock.py", FALLING_CLOCK)
    project.write(
        "model.py",
        """
        import clock, os, threading
        import torch
        import undeterred
        from undeterred import pytorch
        from undeterred.pytorch import _controller
        from undeterred.link.base import Link

        has_trained_on, has_committed = threading.Event(), threading.Event()
        commit = Link.commit_checkpoint

        def commit_late(link, folder, step, *arguments, **options):
            assert step != 4 or has_trained_on.wait(20)
            commit(link, folder, step, *arguments, **options)
            has_committed.set()

        Link.commit_checkpoint = commit_late
        _controller.BACKGROUND_BYTES = 0

        class Trial(pytorch.PyTorchTrial):
            def __init__(self, context):
                self.context, self.run = context, context.run
                self.model = context.wrap_model(torch.nn.Linear(1, 1))
                context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
                self.run.log({"parameters": 2})

            def build_training_data_loader(self):
                return pytorch.DataLoader(torch.zeros(3, 1))

            build_validation_data_loader = build_training_data_loader

            def train_batch(self, batch, epoch_idx, batch_idx):
                self.run.log({"by_default": batch_idx})
                self.run.log({"within_epoch": batch_idx}, step=batch_idx % 3)
                if (undeterred.get_cluster_info().trial._trial_run_id, batch_idx) == (1, 6):
                    has_trained_on.set()
                    assert has_committed.wait(30)
                    os.kill(os.getpid(), 9)
                return {"loss": batch_idx}

            def evaluate_batch(self, batch):
                return {"validation_error": 0.0}
        """,
    )
    project.run(
        entrypoint="model:Trial",
        max_restarts=1,
        hyperparameters={"global_batch_size": 1},
        searcher={"max_length": {"batches": 8}},
        min_checkpoint_period={"batches": 4},
    )
    assert points("by_default") == [(batch, batch) for batch in range(8)]
    assert points("within_epoch") == [(batch % 3, batch) for batch in range(8)]
    assert points("parameters") == [(0, 2)]
    assert len(client.get_trial(1).series("within_epoch", superseded=True)) == 8 + 3
