import pytest
from docs.pages import Page


@pytest.fixture
def written(tmp_path):
    """Makes a page of some text, for the tests that show that each check can fail."""

    def written(text):
        (tmp_path / "page.md").write_text(text)
        return Page(tmp_path / "page.md")

    return written
