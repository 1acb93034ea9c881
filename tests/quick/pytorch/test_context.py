import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch_support import Classifier, fit, network, samples, variant

from undeterred import check, client, pytorch
from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import Batch


def test_settings_are_those_given_to_init():
    config = {"data": {"path": "digits"}}
    with pytorch.init(hparams={"global_batch_size": 8}, exp_conf=config) as context:
        assert context.get_hparams() == {"global_batch_size": 8}
        assert context.get_global_batch_size() == context.get_per_slot_batch_size() == 8
        assert context.get_experiment_config() == config
        assert context.get_data_config() == {"path": "digits"}
        assert (context.get_experiment_id(), context.get_trial_id()) == (1, 1)
        assert (context.device.type, context.distributed.size) == ("cpu", 1)
        with pytest.raises(ValueError, match="Did you mean 'global_batch_size'"):
            context.get_hparam("global_batchsize")


def test_settings_that_were_not_given_are_errors():
    with pytorch.init() as context:
        for name in ("hparams", "experiment_config", "data_config", "global_batch_size"):
            with pytest.raises(ValueError, match="given to this trial"):
                getattr(context, f"get_{name}")()


def test_a_plain_script_is_not_seeded():
    before = torch.get_rng_state()
    with pytorch.init():
        assert torch.equal(torch.get_rng_state(), before)


def test_the_only_model_and_optimizer_can_be_asked_for(caplog):
    with pytorch.init() as context:
        trial = Classifier(context)
        assert context.get_model() is trial.model
        assert context.get_optimizer() is trial.optimizer
        assert context.get_lr_scheduler() is None
        context.wrap_model(network())
        context.wrap_optimizer(trial.make_optimizer(), backward_passes_per_step=2)
        for method in (context.get_model, context.get_optimizer):
            with pytest.raises(check.CheckFailedError, match="exactly one"):
                method()
    assert "backward_passes_per_step" in caplog.text


def test_the_context_knows_the_batch_and_the_epoch():
    places = []

    class Placed(Classifier):
        def train_batch(self, *, batch, epoch_idx, batch_idx):
            context = self.context
            assert context.current_train_batch() == batch_idx
            assert context.current_train_epoch() == epoch_idx
            places.append((batch_idx, epoch_idx, context.is_epoch_start(), context.is_epoch_end()))
            return super().train_batch(batch, epoch_idx, batch_idx)

    first = fit(Placed, 4)
    resumed = fit(Placed, 11, latest_checkpoint=first.checkpoints[4].uuid)
    assert places == [(n, n // 5, n in (0, 5, 10), n in (4, 9)) for n in range(11)]
    assert resumed.trial.context.get_initial_batch() == 4
    with pytorch.init() as context, pytest.raises(RuntimeError, match="not started"):
        context.is_epoch_start()


def test_a_stop_request_saves_at_the_next_boundary_without_validating():
    class Stopping(Classifier):
        def train_batch(self, batch, epoch_idx, batch_idx):
            if batch_idx == 4:
                self.context.set_stop_requested(True)
            return super().train_batch(batch, epoch_idx, batch_idx)

    stopped = fit(Stopping, 20, reporting_period=Batch(3))
    assert list(stopped.checkpoints) == [6]
    assert len(stopped.losses) == 6
    assert not stopped.trial.validated_on


def test_the_run_records_at_the_current_step():
    class Logging(Classifier):
        def evaluate_batch(self, batch, batch_idx):
            self.context.run.log({"index": batch_idx}, group="extra")
            return {}

    series = fit(Logging, 4).record.series("index")
    assert (series.step.tolist(), series.value.tolist()) == ([4, 4, 4], [0, 1, 2])


def scalars(managed):
    events = EventAccumulator(str(managed.trial.context.get_tensorboard_path())).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


class Charting(Classifier):
    def evaluate_batch(self, batch):
        self.context.get_tensorboard_writer().add_scalar("own", 5, 1)
        return {"error": 0.25, "validation_loss": 1}


def test_tensorboard_gets_determineds_tags():
    found = scalars(fit(Charting, 4, reporting_period=Batch(2)))
    assert {"own", "Determined/validation_loss"} < found.keys()
    assert [event.step for event in found["Determined/loss"]] == [2, 4]
    assert [(event.step, event.value) for event in found["Determined/val_error"]] == [(4, 0.25)]


def test_tensorboard_can_be_left_to_the_trial():
    managed = fit(Charting, 1, init={"enable_tensorboard_logging": False})
    assert not managed.trial.context.get_enable_tensorboard_logging()
    assert list(scalars(managed)) == ["own"]


def test_the_profiler_steps_with_the_batches_and_leaves_a_trace():
    class Profiled(Classifier):
        def __init__(self, context):
            super().__init__(context)
            context.set_profiler(
                schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
            )

    (trace,) = fit(Profiled, 4).trial.context.get_tensorboard_path().glob("*.pt.trace.json")
    assert "ProfilerStep#2" in trace.read_text()


def unwrapping(self, context):
    self.context = context


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"__init__": unwrapping}, "must call context.wrap_model"),
        ({"evaluate_batch": pytorch.PyTorchTrial.evaluate_batch}, "exactly one of"),
        ({"evaluate_full_dataset": lambda self, data_loader: {}}, "exactly one of"),
        ({"training": lambda: None}, "build_training_data_loader must return"),
        ({"validation": lambda: samples(4)}, "not TensorDataset"),
        ({"training": lambda: pytorch.DataLoader(samples(0))}, "training data loader yields no"),
        ({"validation": lambda: pytorch.DataLoader(samples(0))}, "validation data loader yields"),
        ({"validation": lambda: iter(())}, "validation data loader yields"),
        ({"train_batch": lambda self, **_: None}, "train_batch must return a dict"),
        ({"train_batch": lambda self, batch_idx, **_: {batch_idx: 1}}, "same metrics"),
        ({"evaluate_batch": lambda self, batch: 1.0}, "evaluate_batch must return a dict"),
        ({"evaluation_reducer": lambda self: {"x": pytorch.Reducer.MAX}}, "one for each of"),
    ],
)
def test_a_mistake_in_a_trial_is_an_ordinary_exception_that_names_it(changes, complaint):
    with pytest.raises(Exception, match=complaint) as raised:
        fit(variant(**changes), 2)
    assert isinstance(raised.value, InvalidExperimentException)


def test_a_validation_metric_that_is_no_number_is_left_out(caplog):
    outputs = {"word": "a", "none": None, "masked": np.ma.masked, "loss": 0.5}
    fit(variant(evaluate_batch=lambda self, batch: outputs), 2)
    (report,) = client.get_trial(1).iter_metrics("validation")
    assert {name: report.metrics[name] for name in outputs.keys() & report.metrics} == {"loss": 0.5}
    assert "'word' is left out" in caplog.text
