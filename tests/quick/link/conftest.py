import contextlib

import pytest
from node_support import Site


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as running:
        yield running
