import textwrap
from pathlib import Path

import pytest

from undeterred.config import load_config
from undeterred.errors import InvalidConfigurationException


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load text or bytes as `exp.yaml`. Text that has no searcher gets one, after its last line."""
    monkeypatch.chdir(tmp_path)

    def load(content, *overrides):
        if isinstance(content, str):
            content = textwrap.dedent(content).strip("\n")
            if "searcher:" not in content:
                content += "\nsearcher: {name: single, metric: loss}\n"
            content = content.encode()
        Path("exp.yaml").write_bytes(content)
        return load_config("exp.yaml", overrides)

    return load


@pytest.fixture
def refusal(load):
    def refusal(content, *overrides):
        with pytest.raises(InvalidConfigurationException) as caught:
            load(content, *overrides)
        return str(caught.value)

    return refusal


SAMPLES = sorted(Path(__file__).with_name("samples").iterdir())


@pytest.fixture(scope="session", params=SAMPLES, ids=lambda path: path.stem)
def sample(request):
    return request.param
