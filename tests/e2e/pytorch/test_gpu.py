import pytest
import torch
from torch_support import (
    Augmented,
    Classifier,
    assert_resumes_exactly,
    fit,
    network,
    on_ranks,
    same,
    samples,
    stored_state,
    variant,
)

from undeterred import pytorch
from undeterred.pytorch import Batch
from undeterred.pytorch._controller import BACKGROUND_BYTES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LOADERS = {
    "whole batches": lambda: pytorch.DataLoader(samples(40), 4),
    "sample by sample": lambda: pytorch.DataLoader(list(samples(40)), 4),
    "workers": lambda: pytorch.DataLoader(samples(40), 4, num_workers=2),
}


@pytest.fixture(autouse=True)
def device():
    """Leaves the GPUs visible."""
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_arrive_whole_while_the_gpu_is_busy(kind):
    sums = []

    def train_batch(self, batch, **_):
        assert batch[0].is_cuda
        torch.cuda._sleep(5_000_000)  # Later batches are copied before this one is read.
        sums.append(batch[2].sum())
        return {}

    fit(variant(training=LOADERS[kind], train_batch=train_batch), 20)
    assert [total.item() for total in sums] == [16 * n + 6 for n in range(10)] * 2


@pytest.mark.parametrize("kind", LOADERS)
def test_the_loop_does_not_wait_for_the_gpu_between_batches(kind):
    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.loss(batch))
        self.context.step_optimizer(self.optimizer)
        torch.cuda.set_sync_debug_mode("error" if batch_idx < 11 else "default")
        return loss

    assert len(fit(variant(training=LOADERS[kind], train_batch=train_batch), 12).losses) == 12


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_that_cannot_be_pinned_arrive_too(workers):
    def collate(items):
        return torch.arange(3).expand(len(items), 3), torch.eye(2).to_sparse_csr()

    def train_batch(self, batch, **_):
        assert batch[0].is_cuda and batch[1].is_cuda
        return {"total": batch[0].sum() + batch[1].values().sum()}

    def training():
        return pytorch.DataLoader(samples(40), 4, collate_fn=collate, num_workers=workers)

    trial = fit(variant(training=training, train_batch=train_batch), 3).record
    assert trial.series("total").value.tolist() == [14] * 3


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_resume_is_exact(precision):
    trial_class = variant(
        make_model=lambda self: network(dropout=0.3),
        training=lambda: pytorch.DataLoader(Augmented(samples(20)), 4, shuffle=True),
    )
    settings = {"precision": precision, "aggregation_frequency": 2}
    unbroken = assert_resumes_exactly(trial_class, 20, [7], optimizations=settings)
    assert unbroken.trial.optimizer.state


def test_a_background_checkpoint_holds_its_own_step_in_host_memory():
    def make_model(self):
        model = network()
        model.register_buffer("ballast", torch.zeros(BACKGROUND_BYTES))
        return model

    large = variant(make_model=make_model)
    written = stored_state(fit(large, 9, checkpoint_period=Batch([2])).checkpoints[2])
    expected = {name: tensor.cpu() for name, tensor in fit(large, 2).weights.items()}
    assert same(written["models_state_dict"][0], expected)


def as_rank_reduce():
    class Summing(Classifier):
        def __init__(self, context):
            super().__init__(context)
            self.total = context.wrap_reducer(sum, "total", for_training=False)

        def evaluate_batch(self, batch):
            self.total.update(batch[2].sum())
            return super().evaluate_batch(batch)

    managed = assert_resumes_exactly(Summing, 6, [3])
    weights = {name: tensor.cpu() for name, tensor in managed.weights.items()}
    return weights, managed.trial.context.device.index, managed.reports("validation")[6]["total"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ranks_train_reduce_and_resume_over_nccl():
    (first, second), _ = on_ranks(2, as_rank_reduce)
    assert same(first[0], second[0])
    assert [first[1:], second[1:]] == [(0, 45), (1, 45)]
