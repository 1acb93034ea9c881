"""How settings and URLs become locations, and where their keys go. Nothing here is reached for."""

import json
import subprocess
import sys

import pytest

from undeterred.errors import InvalidExperimentException
from undeterred.storage import locations
from undeterred.storage.buckets import keys
from undeterred.storage.buckets.address import Address
from undeterred.system.home import Home
from undeterred.system.masking import MASK, Masker

ACCOUNT = "https://me.blob.core.windows.net"
CONNECTION = "DefaultEndpointsProtocol=https;AccountName=me;AccountKey=hush-hush=="


@pytest.mark.parametrize(
    ("given", "shown", "endpoint"),
    [
        ("s3://b", "s3://b", ""),
        ("s3://b/p//q/?endpoint_url=http://h:9/base/", "s3://b/p/q", "http://h:9/base"),
        ("s3://h:9000/b/p", "s3://b/p", "http://h:9000"),
        ("s3://h:443/b", "s3://b", "https://h:443"),
        ("gcs://b/p;q #", "gs://b/p;q #", ""),
        ("az://c/p", "az://c/p", ""),
        ("azure://me.blob.core.windows.net/c/p", "az://c/p", ACCOUNT),
        ({"type": "s3", "bucket": "b", "prefix": "/p/"}, "s3://b/p", ""),
        ({"type": "gcs", "bucket": "b", "prefix": None}, "gs://b", ""),
        ({"type": "azure", "container": "c/p", "account_url": f"{ACCOUNT}/"}, "az://c/p", ACCOUNT),
        ({"type": "azure", "container": "c", "connection_string": CONNECTION}, "az://c", ACCOUNT),
    ],
)
def test_a_location_holds_the_endpoint_and_takes_a_name_as_a_path_does(given, shown, endpoint):
    location = (Address.of_url if isinstance(given, str) else Address.of_setting)(given).location
    assert locations.is_url(location)
    inside = Address.of_location(f"{location}/name")
    assert (str(inside), inside.endpoint) == (f"{shown}/name", endpoint)
    assert "hush" not in location


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("ftp://me:hush@h/p", "ftp:// is not supported"),
        ("s3://me:hu/sh@b/p", "cannot hold a login"),
        ("az://c/p?sig=hush", "cannot hold a login or options"),
        ("s3:///p", "by its name alone"),
        ("gs://b/../p", "must stay inside its bucket"),
        ({"type": "s3", "bucket": "b", "prefix": "theirs?versionId="}, "a question mark"),
        ("s3://b/p\\q", "a backslash"),
        ({"type": "s3", "bucket": "b", "secret_key": "hush"}, "both access_key and secret_key"),
        ({"type": "s3", "bucket": "b", "endpoint_url": "http://me:hush@h"}, "endpoint_url must"),
        ({"type": "azure", "container": "c", "account_url": "https://h?sig=hush"}, "account_url"),
    ],
)
def test_a_mistake_is_named_and_no_credential_repeated(given, said):
    with pytest.raises(InvalidExperimentException, match=said) as raised:
        locations.check(given)
    assert "hush" not in str(raised.value)


def test_kept_keys_are_private_and_the_nearest_serve(home):
    store, outer, inner = Home(home), Address("s3", "b"), Address("s3", "b", "p")
    keys.keep(store, outer, {"secret_key": "outer"})
    keys.keep(store, inner, {"secret_key": "inner"})
    assert {path.stat().st_mode & 0o777 for path in store.buckets.iterdir()} == {0o600}
    assert keys.find(store, inner / "uuid") == {"s3://b/p": {"secret_key": "inner"}}
    assert keys.find(store, outer / "p2") == {"s3://b": {"secret_key": "outer"}}
    assert keys.find(store, Address("s3", "b", "p", "http://elsewhere")) == {}


def test_a_nodes_log_hides_each_key_however_its_variables_are_printed(home):
    given = dict.fromkeys(("access_key", "secret_key", "connection_string", "credential"))
    keys.keep(Home(home), Address("s3", "b"), {name: f"hush-{name}" for name in given})
    variables = keys.environment(Home(home), ["s3://b/p"])
    assert json.dumps(variables).count("hush") == 4
    assert "hush" not in Masker(variables).text(json.dumps(variables))


def test_a_hidden_connection_string_leads_to_its_account_unless_two_fit(home):
    store, account = Home(home), Address("az", "c", "", ACCOUNT)
    keys.keep(store, account, {"connection_string": CONNECTION})
    hidden = (store, Address("az", "c"), {"connection_string": MASK})
    assert keys.revealed(*hidden) == (account, {"connection_string": CONNECTION})
    keys.keep(store, Address("az", "c", "", "https://other"), {"connection_string": "other"})
    with pytest.raises(InvalidExperimentException, match=r"Write out .* connection_string"):
        keys.revealed(*hidden)


def test_a_checkpoint_in_a_folder_imports_nothing_for_buckets():
    script = """
import sys
from undeterred import core
with core.init() as context, context.checkpoint.store_path():
    pass
assert not [name for name in sys.modules if name == "fsspec" or ".buckets." in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
