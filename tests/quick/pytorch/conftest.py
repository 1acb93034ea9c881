import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def script_folder(tmp_path, monkeypatch, caplog):
    """A plain script's working folder is its code, so it must not be this repository."""
    folder = tmp_path / "script"
    folder.mkdir()
    monkeypatch.chdir(folder)
    caplog.set_level(logging.INFO, "undeterred")
    return folder


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The expected answers are the CPU's. The GPU tests override this fixture."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
