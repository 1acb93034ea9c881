import subprocess
import sys

import pytest

TOO_NEW = "types.ModuleType('tensorflow'); tf.__spec__ = object(); tf.__version__ = '2.16.1'"


@pytest.mark.parametrize(
    ("tensorflow", "cause"), [("None", "needs tensorflow"), (TOO_NEW, "2.16.1 has no Estimator")]
)
def test_an_unfit_tensorflow_is_explained_in_one_line(tensorflow, cause):
    code = f"import sys, types; sys.modules['tensorflow'] = tf = {tensorflow}\n"
    code += "import determined.estimator"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    message = result.stderr.splitlines()[-1]
    assert cause in message
    assert message.endswith('pip install ".[estimator]"')
