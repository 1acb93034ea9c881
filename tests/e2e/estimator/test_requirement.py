import subprocess
import sys

import pytest

from undeterred import client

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


def test_a_trial_class_is_refused_with_that_line_alone(project):
    code = f"import sys, types\nsys.modules['tensorflow'] = tf = {TOO_NEW}\n"
    project.write("model_def.py", code + "from determined.estimator import EstimatorTrial\n")
    done = project.run(entrypoint="model_def:Trial", max_restarts=3, check=False)
    logs = "\n".join(client.get_trial(1).logs())
    assert done.returncode != 0
    assert logs.count("2.16.1 has no Estimator") == 1
    assert "Traceback" not in logs + done.stdout + done.stderr
