"""Logging a GPU's values, with a subclass in place of the GPU that notes who touches it."""

import ctypes
import threading
from typing import ClassVar

import pytest
from support import wait_until

import undeterred
from undeterred import client

torch = pytest.importorskip("torch")


class Elsewhere(torch.Tensor):
    """Its copies to the host arrive only at `compute`."""

    device = torch.device("mps")
    threads: ClassVar = set()
    copies: ClassVar = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.threads.add(threading.current_thread())
        assert function.__name__ not in ("item", "tolist", "cpu", "numpy", "__float__")
        if function.__name__ == "copy_":
            assert kwargs == {"non_blocking": True}
            return cls.copies.append((args[0], args[1].clone()))
        return super().__torch_function__(function, types, args, kwargs)

    def __del__(self):
        self.threads.add(threading.current_thread())

    @classmethod
    def compute(cls):
        while cls.copies:
            target, source = cls.copies.pop()
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


def series(name):
    trial = client.get_trial(1)
    if ("training", name) not in trial.series_names():
        return []
    found = trial.series(name)
    return list(zip(found.step.tolist(), found.value.tolist(), strict=True))


def test_values_arrive_in_order_by_themselves_and_no_other_thread_touches_a_tensor():
    given = [(0.5, torch.bfloat16), (0.1, torch.float64), (-(2**40), torch.int64), (1, torch.bool)]
    expected = [(step, value) for step, (value, _) in enumerate(given)]
    with undeterred.init(capture=False) as run:
        for value, dtype in given:
            run.log({"x": torch.tensor([[value]], dtype=dtype).as_subclass(Elsewhere)})
        assert series("x") == []
        Elsewhere.compute()
        wait_until(lambda: series("x") == expected)
    assert Elsewhere.threads == {threading.current_thread()}


def test_nothing_is_added_to_a_graph_that_is_being_captured(monkeypatch, caplog):
    with undeterred.init(capture=False) as run, monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        run.log({"x": torch.ones(()).as_subclass(Elsewhere), "lr": 1})
    assert (Elsewhere.copies, series("x"), series("lr")) == ([], [], [(0, 1)])
    assert "CUDA graph" in caplog.text


def test_a_checkpoints_copy_is_made_by_the_training_threads_operations_alone(monkeypatch):
    from undeterred.pytorch._host_buffers import HostBuffers

    threads, copy = set(), torch.Tensor.copy_

    def noting(*args, **kwargs):
        threads.add(threading.current_thread())
        return copy(*args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "copy_", noting)
    base = torch.arange(24.0).reshape(4, 6)
    complex_ = torch.complex(base, base)
    state = [base + 1, base.T, base[1:], base[:, ::2], base[0].expand(3, 6), complex_.conj()] * 2
    state += [base[:0], complex_.clone().conj(), base.clone()[:, ::2]]
    buffers = HostBuffers()
    assert all(map(torch.equal, buffers.copy(state), state))
    assert (threads, buffers.is_plain) == ({threading.current_thread()}, True)

    class Special(torch.Tensor):
        def __deepcopy__(self, _):
            return self.clone()

    buffers.copy([base.as_subclass(Special)])
    assert not buffers.is_plain
