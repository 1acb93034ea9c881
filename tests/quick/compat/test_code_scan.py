import importlib
import textwrap

import pytest

from undeterred.orchestration.submitting.code_scan import scan


@pytest.fixture
def warnings(tmp_path):
    def warnings(code, *other_names):
        (tmp_path / "source").write_text(textwrap.dedent(code).lstrip())
        (tmp_path / "empty").touch()
        others = dict.fromkeys(other_names, tmp_path / "empty")
        return scan({"lib/a.py": tmp_path / "source", "notes.txt": tmp_path / "source", **others})

    return warnings


def test_what_we_lack_is_listed_by_line(warnings):
    found = warnings("""
        import determined as det, model_hub.huggingface as hf
        from determined.pytorch import PyTorchTrial, Absent, deepspeed
        from determined_common.absent import *
        from determined import pytorch as dp
        class Trial(det.absent.Base, dp.Missing, hf.Base): ...
    """)
    assert found == [
        f"lib/a.py:{line}: Undeterred does not provide {name}"
        for line, name in [
            (1, "model_hub"),
            (2, "determined.pytorch.Absent"),
            (2, "determined.pytorch.deepspeed"),
            (3, "determined_common.absent"),
            (5, "determined.absent"),
            (5, "determined.pytorch.Missing"),
        ]
    ]


def test_what_works_is_not_listed(warnings):
    code = """
        import determined as det, model_hub
        from determined.experimental import client, core_v2, Determined
        from determined.tensorboard.metric_writers.pytorch import TorchWriter
        from determined.core._context import Context
        from determined import util
        from .determined import anything
        det.__version__, det.pytorch.samplers.RepeatSampler, det.core.PreemptMode.ChiefOnly
        core_v2.train.report_metrics, client.get_trial, det.common.util.yaml_safe_load
        def f(util): return util.shape
    """
    assert warnings(code, "model_hub/__init__.py") == []


@pytest.mark.parametrize("module", ["", ".core", ".experimental", ".experimental.client"])
def test_every_name_that_a_module_exports_is_known(warnings, module):
    ours = importlib.import_module(f"undeterred{module}")
    names = getattr(ours, "__all__", None) or dir(ours)
    assert warnings(f"from determined{module} import {', '.join(names)}") == []


def test_only_shared_temporary_paths_are_listed(warnings):
    found = warnings("""
        a = "/tmp"
        b = f"/tmp/data-rank{rank}"
        c = f"{root}/tmp/x", root + "/tmp/x", "/tmpfs", f"/tmp/{info.trial.trial_id}"
        d = tempfile.mkdtemp(dir="/tmp")  # "/tmp"
    """)
    assert [text.split()[0] for text in found] == ["lib/a.py:1:", "lib/a.py:2:"]
    assert "'/tmp/data-rank'; use tempfile" in found[1]


@pytest.mark.parametrize("code", ["print '/tmp'", "'/tmp'\0", "'/tmp'" + "+a" * 100_000], ids=len)
def test_a_file_that_does_not_parse_is_passed_over(warnings, code):
    assert warnings(f"{code}\n)") == []


def test_keras_is_provided(warnings):
    found = warnings("""
        from determined import keras
        from determined.keras.callbacks import EarlyStopping, Absent
        names = keras.TFKerasTrial, keras.DeterminedCallback, keras.callbacks.TensorBoard
    """)
    assert found == ["lib/a.py:2: Undeterred does not provide determined.keras.callbacks.Absent"]
