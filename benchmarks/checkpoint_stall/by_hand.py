"""PyTorch's own ways to save a state, and a plain copy of it."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.checkpoint_stall import task

State = dict[str, torch.Tensor]
Save = Callable[[State], Future | None]


def copy() -> Save:
    buffers: State = {}

    def save(state: State) -> None:
        for name, tensor in state.items():
            if name not in buffers:
                buffers[name] = torch.empty_like(tensor)
            buffers[name].copy_(tensor)

    return save


def torch_save() -> Save:
    return lambda state: torch.save(state, "state.pth")


def async_save() -> Save:
    return lambda state: dcp.async_save(state, checkpoint_id="state", no_dist=True)


def async_save_reusing() -> Save:
    # Each of these is for a GPU or for a second process.
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    stager = DefaultStager(options)
    return lambda state: dcp.async_save(
        state, checkpoint_id="state", no_dist=True, async_stager=stager
    )


def main(method: str) -> None:
    makers = {maker.__name__: maker for maker in (copy, torch_save, async_save, async_save_reusing)}
    model, save = task.model(), makers[method]()
    # One state throughout, since the stager knows its buffers by the tensors that they copy.
    state = model.state_dict()
    stopwatch = task.Stopwatch()
    while True:
        stopwatch.start()
        writing = save(state)
        stopwatch.stop()
        if writing is not None:
            writing.result()
        os.sync()  # Or the kernel would write during another's turn.
        stopwatch.hand_back()


if __name__ == "__main__":
    main(sys.argv[1])
