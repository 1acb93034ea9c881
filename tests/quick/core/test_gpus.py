import pytest

from undeterred.system import gpus

INSTALLED = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, INSTALLED),
        ("", []),
        ("-1", []),
        ("2, 0", ["GPU-bb33", "GPU-aa11"]),
        ("1,7,0", ["GPU-aa22"]),
        ("GPU-b,GPU-aa2", ["GPU-bb33", "GPU-aa22"]),
        ("GPU-aa", []),
        ("0,0", []),
        ("MIG-cc44", ["MIG-cc44"]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(setting, expected):
    assert gpus.allowed(INSTALLED, setting) == expected
