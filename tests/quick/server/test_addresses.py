"""How a server's address may be written. Nothing here connects to one."""

import pytest

from undeterred.errors import UndeterredError
from undeterred.server.address import Address
from undeterred.system.home import Home


@pytest.mark.parametrize(
    "url",
    ["http://[::1", "http://localhost:abc", "http://localhost:73616", "ftp://localhost", "http://"],
)
def test_a_malformed_address_is_refused_by_the_name_of_its_setting(url, monkeypatch):
    monkeypatch.setenv("UNDETERRED_URL", url)
    with pytest.raises(UndeterredError, match="UNDETERRED_URL must be"):
        Home.from_environment()
    with pytest.raises(UndeterredError, match="public URL must"):
        Address(public_url=url)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("LocalHost:8080/", "http://localhost:8080"),
        (" https://lab.example/Tools/ ", "https://lab.example/Tools"),
        ("http://[::1]:65535", "http://[::1]:65535"),
    ],
)
def test_spellings_of_one_address_are_one_server(written, meant, monkeypatch):
    monkeypatch.setenv("UNDETERRED_URL", written)
    assert Home.from_environment().url == meant
