import math

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import Classifier, fit, samples, variant

from undeterred import check, pytorch
from undeterred.pytorch import Batch, Reducer


def validation_of(trial_class):
    return fit(trial_class, 1).reports("validation")[1]


def mean_index(self, batch):
    return {"mean": batch[2].double().mean()}


@pytest.mark.parametrize("batch_size", [1, 4, 10])
def test_the_mean_is_over_samples_whatever_the_batch_size(batch_size):
    loader = pytorch.DataLoader(samples(10), batch_size=batch_size)
    trial_class = variant(validation=lambda: loader, evaluate_batch=mean_index)
    assert validation_of(trial_class) == {"mean": 4.5, "batches": 1, "epochs": 0}


def test_arrays_keep_their_shape():
    def pair(self, batch, batch_idx, **_):
        return {"pair": torch.tensor([[1.0, 3.0], [5.0, 7.0]][batch_idx])}

    loader = pytorch.DataLoader(samples(8), batch_size=4)
    managed = fit(variant(validation=lambda: loader, evaluate_batch=pair, train_batch=pair), 2)
    assert managed.reports("training")[2]["pair"] == [3, 5]
    assert managed.reports("validation")[2]["pair"] == [3, 5]


def test_values_for_each_sample_are_reduced_over_all_samples():
    trial_class = variant(evaluate_batch=lambda self, batch: {"index": batch[2]})
    assert validation_of(trial_class)["index"] == 4.5


def test_the_trial_can_say_what_a_batch_weighs():
    trial_class = variant(evaluate_batch=mean_index, get_batch_length=lambda self, batch: 1)
    assert validation_of(trial_class)["mean"] == pytest.approx((1.5 + 5.5 + 8.5) / 3)


def test_batches_with_no_sampler_are_measured():
    batches = list(pytorch.DataLoader(samples(10), batch_size=4))
    trial_class = variant(validation=lambda: batches, evaluate_batch=mean_index)
    assert validation_of(trial_class)["mean"] == 4.5


def test_a_batch_of_unknown_type_counts_once_with_a_warning(caplog):
    trial_class = variant(
        validation=lambda: [{1}, {2, 3, 4}], evaluate_batch=lambda self, batch: {"n": len(batch)}
    )
    assert validation_of(trial_class)["n"] == 2
    assert caplog.text.count("define get_batch_length") == 1


def test_each_metric_has_its_own_reducer():
    trial_class = variant(
        evaluate_batch=lambda self, batch: dict.fromkeys(Reducer.__members__, len(batch[0])),
        evaluation_reducer=lambda self: dict(Reducer.__members__),
    )
    assert validation_of(trial_class).items() >= {"AVG": 3.6, "SUM": 10, "MAX": 4, "MIN": 2}.items()


@pytest.mark.parametrize("reducer", Reducer)
def test_nan_stays_nan(reducer):
    trial_class = variant(
        evaluate_batch=lambda self, batch, batch_idx: {"x": [1, math.nan, 2][batch_idx]},
        evaluation_reducer=lambda self: reducer,
    )
    assert math.isnan(validation_of(trial_class)["x"])


def test_training_reports_average_what_each_batch_returned():
    running = torch.zeros(())

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        return {
            "changed_in_place": running.add_(1),
            "sometimes": batch_idx if batch_idx % 2 else None,
            "word": "text",
            "listed": [loss * 0, loss * 0 + 2],
            "epochs": 7,
        }

    managed = fit(variant(train_batch=train_batch), 4)
    assert managed.reports("training")[4] == {
        "changed_in_place": 2.5,
        "sometimes": 2,
        "word": None,
        "listed": [0, 2],
        "epochs": 7,
        "batches": 4,
    }
    assert managed.record.series("changed_in_place").value.tolist() == [1, 2, 3, 4]
    assert managed.record.series("sometimes").step.tolist() == [2, 4]


def test_a_whole_dataset_is_evaluated_in_eval_mode_without_gradients():
    def evaluate_full_dataset(self, *, data_loader):
        assert not self.model.training
        assert not torch.is_grad_enabled()
        return {"count": torch.tensor(sum(len(batch[0]) for batch in data_loader))}

    trial_class = variant(
        evaluate_batch=pytorch.PyTorchTrial.evaluate_batch,
        evaluate_full_dataset=evaluate_full_dataset,
    )
    assert validation_of(trial_class)["count"] == 10


class Counter(pytorch.MetricReducer):
    def reset(self):
        self.count = 0

    def per_slot_reduce(self):
        return self.count

    def cross_slot_reduce(self, per_slot_metrics):
        return {"count": torch.tensor(sum(per_slot_metrics)), "loss": -1}


def test_reducers_cover_one_workload_each_and_override_other_metrics():
    class Reducing(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.counter = context.wrap_reducer(Counter())
            self.highest = context.wrap_reducer(max, "highest", for_training=False)
            self.lowest = context.wrap_reducer(min, "lowest", for_validation=False)
            context.wrap_reducer(max, "never_fed")

        def loss(self, batch):
            self.counter.count += len(batch[0])
            for index in batch[2].tolist():
                self.highest.update(index)
                self.lowest.update(index)
            return super().loss(batch)

    managed = fit(Reducing, 5, reporting_period=Batch(3))
    assert managed.reports("training") == {
        3: {"count": 12, "loss": -1, "lowest": 0, "batches": 3, "epochs": 0},
        5: {"count": 8, "loss": -1, "lowest": 12, "batches": 5, "epochs": 1},
    }
    validation = managed.reports("validation")[5]
    assert (validation["count"], validation["highest"]) == (10, 9)
    assert not {"lowest", "never_fed"} & validation.keys()


def test_reducers_can_be_driven_by_hand():
    with pytorch.init() as context:
        total = context.wrap_reducer(sum, "total")
        total.update(1)
        context.reset_reducers()
        total.update(2)
        total.update(3)
        assert context.reduce_metrics(for_training=True) == {"total": 5}


@pytest.mark.parametrize(("name", "result"), [(None, 1), ("named", {"a": 1})])
def test_a_reducer_returns_a_dict_exactly_when_it_has_no_name(name, result):
    with pytorch.init() as context:
        context.wrap_reducer(lambda values: result, name).update(0)
        with pytest.raises(AssertionError, match="must return a dict"):
            context.reduce_metrics(for_training=False)


def test_a_reducer_is_an_instance_and_is_wrapped_once():
    with pytorch.init() as context:
        with pytest.raises(AssertionError, match="wrapped already"):
            context.wrap_reducer(context.wrap_reducer(Counter()))
        with pytest.raises(AssertionError, match="instance"):
            context.wrap_reducer(Counter)


def test_error_rates():
    scores = nn.functional.one_hot(torch.tensor([0, 1, 2, 2])).float()
    assert pytorch.error_rate(scores, torch.tensor([0, 1, 2, 0])) == 0.25
    chances, labels = torch.tensor([0.9, 0.6, 0.4, 0.1]), torch.tensor([1, 0, 0, 0])
    assert pytorch.binary_error_rate(chances, labels) == 0.25
    assert pytorch.binary_error_rate(chances[:, np.newaxis], labels) == 0.25
    with pytest.raises(check.CheckFailedError, match="one label for each"):
        pytorch.error_rate(scores, torch.tensor([0]))
