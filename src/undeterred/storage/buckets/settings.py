"""From a setting or a location to its bucket. Those who use only folders never import this."""

import os
from collections.abc import Mapping

from undeterred.storage.backend import Setting
from undeterred.storage.buckets import keys, services, session
from undeterred.storage.buckets.address import Address
from undeterred.storage.buckets.bucket import Bucket
from undeterred.system.home import Home


def bucket_at(home: Home, location: str, for_a_run: bool) -> Bucket:
    retry_timeout = session.run_retry_timeout() if for_a_run else 0
    return Bucket(home, Address.of_location(location), retry_timeout)


def location_of(setting: Setting) -> str:
    return _read(setting)[0].location


def tried_out(home: Home, setting: Setting) -> str:
    """Test that a bucket takes files, keep the keys that were given, and return its location."""
    address, given = keys.revealed(home, *_read(setting))
    Bucket(home, address, given=given).try_out()
    if given:
        keys.keep(home, address, given)
    return address.location


def _read(setting: Setting) -> tuple[Address, keys.Keys]:
    if isinstance(setting, Mapping):
        address, given = Address.of_setting(setting), keys.written_in(setting)
    else:
        address, given = Address.of_url(os.fspath(setting)), {}
    services.require(address)
    return address, given
