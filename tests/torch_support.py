"""A small trial, and ways to train it without starting an experiment."""

import copy
import importlib.util
import inspect
import logging
import multiprocessing
import os
import pickle
import random
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from undeterred import client, pytorch
from undeterred.pytorch import Batch

CLASSES = 3


def samples(count, seed=0):
    """Each is its features, its class and its own index."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 4, generator=generator)
    return TensorDataset(features, features[:, :CLASSES].argmax(dim=1), torch.arange(count))


def noise():
    return torch.rand(4) + float(np.random.rand()) + random.random()


class Augmented(Dataset):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        features, *rest = self.source[index]
        return features + 0.1 * noise(), *rest


def network(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, CLASSES))


class Classifier(pytorch.PyTorchTrial):
    """Five batches an epoch, in order. It remembers the samples that it was given."""

    def __init__(self, context):
        self.context = context
        self.trained_on, self.validated_on = [], []
        self.model = context.wrap_model(self.make_model())
        self.optimizer = context.wrap_optimizer(self.make_optimizer())

    def make_model(self):
        return network()

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=0.01)

    def build_training_data_loader(self):
        return pytorch.DataLoader(samples(20), batch_size=4)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(samples(10, seed=1), batch_size=4)

    def loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.trained_on.append(batch[2].tolist())
        loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        self.validated_on.append(batch[2].tolist())
        return {"validation_loss": self.loss(batch)}


def variant(base=Classifier, *, training=None, validation=None, callbacks=None, **methods):
    """A subclass. The first three make its loaders and its callbacks, from no arguments."""
    makers = {
        "build_training_data_loader": training,
        "build_validation_data_loader": validation,
        "build_callbacks": callbacks,
    }
    methods |= {name: staticmethod(make) for name, make in makers.items() if make}
    return type(base.__name__, (base,), methods)


@dataclass
class Fit:
    trial: pytorch.PyTorchTrial
    record: client.Trial

    @property
    def weights(self):
        model = self.trial.context.models[0]
        return copy.deepcopy(getattr(model, "module", model).state_dict())

    @property
    def losses(self):
        return self.record.series("loss", "training").value.tolist()

    @property
    def checkpoints(self):
        return by_step(self.record)

    def reports(self, group):
        return {r.steps_completed: r.metrics for r in self.record.iter_metrics(group)}


def by_step(record):
    return {c.metadata["steps_completed"]: c for c in record.list_checkpoints()}


def fit(trial_class, length, *, seed=0, hparams=None, optimizations=None, init=None, **options):
    """Train as a plain script does. A bare number is a length in batches."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    config = {"optimizations": optimizations} if optimizations else None
    with pytorch.init(**{"hparams": hparams, "exp_conf": config, **(init or {})}) as context:
        trial = trial_class(context)
        length = Batch(length) if isinstance(length, int) else length
        pytorch.Trainer(trial, context).fit(max_length=length, **options)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # The chief has closed the trial, so all ranks can read it.
    return Fit(trial, client.get_trial(context.get_trial_id()))


def same(first, second):
    """Bit for bit."""
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def flat(batches):
    return [item for batch in batches for item in batch]


def assert_resumes_exactly(trial_class, length, steps, **options):
    """Each resume starts from other seeds, so all that it gets right came from the checkpoint."""
    unbroken = fit(trial_class, length, checkpoint_period=Batch(steps), **options)
    for step in steps:
        uuid = unbroken.checkpoints[step].uuid
        resumed = fit(trial_class, length, seed=step, latest_checkpoint=uuid, **options)
        assert resumed.trial.trained_on == unbroken.trial.trained_on, step
        assert resumed.losses == unbroken.losses[step:], step
        assert same(resumed.weights, unbroken.weights), step
        assert resumed.reports("validation")[length] == unbroken.reports("validation")[length]
    return unbroken


def stored_state(checkpoint):
    return torch.load(Path(checkpoint.download()) / "state_dict.pth", weights_only=False)


def on_ranks(size, function, *arguments):
    """Call a module-level function in each of `size` ranks. Return their results and their log."""
    processes = multiprocessing.get_context("forkserver")
    slow_imports = ["pytest", "torch._dynamo", "undeterred.pytorch", "undeterred.client"]
    processes.set_forkserver_preload(slow_imports)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    group = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    call = (inspect.getfile(function), function.__name__, arguments)
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(size)]
        ranks = [
            processes.Process(target=_be_rank, args=(rank, {**os.environ, **group}, result, *call))
            for rank, result in enumerate(results)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
                assert process.exitcode == 0, _log_in(folder)
        finally:
            for process in ranks:
                process.kill()
        return [pickle.loads(path.read_bytes()) for path in results], _log_in(folder)


def _log_in(folder):
    return "".join(path.read_text() for path in sorted(Path(folder).glob("*.stderr")))


def _be_rank(rank, variables, result, file, name, arguments):
    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    with result.with_suffix(".stderr").open("w") as errors:
        os.dup2(errors.fileno(), 2)
    logging.basicConfig(level=logging.INFO)
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # One group for all of the function's fits, as a script that makes its own would have.
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    value = getattr(module, name)(*arguments)
    result.write_bytes(pickle.dumps(value))
