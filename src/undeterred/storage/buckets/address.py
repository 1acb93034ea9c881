"""Where something lies in a bucket, and how settings, URLs and the catalog each write that.

In the catalog it is `s3://BUCKET;ENDPOINT/PATH`, with the endpoint quoted, or left out along with
its semicolon. So a name can be added to its end as to any path, and it has room for no credential.
"""

import dataclasses
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.storage import files
from undeterred.storage.buckets import SCHEMES

_BUCKET_NAME = re.compile(r"[\w$][\w.-]*", re.ASCII)
_ENDPOINT = re.compile(r"https?://[^\s/@?#;]+(/[^\s@?#;]*)?")
_HOST_AND_PORT = re.compile(r"[\w.-]+:(\d+)")


@dataclasses.dataclass(frozen=True)
class Address:
    """A bucket, or a path in one, at a service."""

    scheme: str
    bucket: str
    path: str = ""
    endpoint: str = ""

    @classmethod
    def of_location(cls, location: str) -> "Address":
        scheme, _, rest = location.partition("://")
        authority, _, path = rest.partition("/")
        bucket, _, endpoint = authority.partition(";")
        return cls(scheme, bucket, path, urllib.parse.unquote(endpoint))

    @classmethod
    def of_setting(cls, setting: Mapping[str, Any]) -> "Address":
        scheme = SCHEMES[setting["type"]]
        if scheme == "az":
            # Determined lets a container's name go on with a path.
            container, _, path = str(setting.get("container") or "").partition("/")
            account = setting.get("account_url") or _account_url(setting.get("connection_string"))
            return _checked(scheme, container, path, account)
        bucket, prefix = str(setting.get("bucket") or ""), setting.get("prefix") or ""
        return _checked(scheme, bucket, prefix, setting.get("endpoint_url") or "")

    @classmethod
    def of_url(cls, url: str) -> "Address":
        """Parse a URL. No message repeats it, as it may hold a credential."""
        scheme, _, rest = url.partition("://")
        rest, _, query = rest.partition("?")
        options = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        endpoint = options.pop("endpoint_url", "") if scheme == "s3" else ""
        if scheme not in ("s3", "gs", "gcs", "az", "azure"):
            raise InvalidExperimentException(
                f"Storage at {scheme}:// is not supported. Give a folder, or a URL that begins "
                "s3://, gs://, az:// or azure://."
            )
        if "@" in rest or options:
            raise InvalidExperimentException(
                f"A URL that begins {scheme}:// cannot hold a login or options"
                f"{', other than endpoint_url' * (scheme == 's3')}. Keys go in the environment."
            )
        bucket, _, path = rest.partition("/")
        # ClearML's two forms name a host before the bucket.
        if scheme == "azure":
            endpoint, (bucket, _, path) = f"https://{bucket}", path.partition("/")
        elif scheme == "s3" and not endpoint and (host := _HOST_AND_PORT.fullmatch(bucket)):
            endpoint = f"{'https' if host[1] == '443' else 'http'}://{bucket}"
            bucket, _, path = path.partition("/")
        return _checked(SCHEMES.get(scheme, scheme), bucket, path, endpoint)

    @property
    def location(self) -> str:
        endpoint = f";{urllib.parse.quote(self.endpoint, safe=':')}" if self.endpoint else ""
        return f"{self.scheme}://{self.bucket}{endpoint}/{self.path}".removesuffix("/")

    @property
    def key(self) -> str:
        """The path as fsspec takes it."""
        return f"{self.bucket}/{self.path}".removesuffix("/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def lineage(self) -> list["Address"]:
        """This address and each that holds it, ending with the bucket."""
        parts = self.path.split("/") if self.path else []
        paths = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
        return [dataclasses.replace(self, path=path) for path in paths]

    def __truediv__(self, name: str) -> "Address":
        return dataclasses.replace(self, path=f"{self.path}/{name}".strip("/"))

    def __str__(self) -> str:
        """As other tools take it."""
        return f"{self.scheme}://{self.key}"


def _checked(scheme: str, bucket: str, path: str, endpoint: str) -> Address:
    path = "/".join(part for part in path.split("/") if part not in ("", "."))
    if not _BUCKET_NAME.fullmatch(bucket):
        raise InvalidExperimentException(
            f"{'A container' if scheme == 'az' else 'A bucket'} must be given by its name alone: "
            "letters, digits, dots, dashes and underscores."
        )
    if path and not files.is_inside(path):
        raise InvalidExperimentException(f"The prefix {path!r} must stay inside its bucket.")
    if set(path) & set("?\\"):  # s3fs may cut a name at the one, and servers rewrite the other.
        raise InvalidExperimentException(
            f"The prefix {path!r} cannot hold a question mark or a backslash."
        )
    if endpoint and not _ENDPOINT.fullmatch(endpoint):
        raise InvalidExperimentException(
            f"{'account_url' if scheme == 'az' else 'endpoint_url'} must be only an address that "
            "begins http:// or https://, with no login or token in it."
        )
    return Address(scheme, bucket, path, endpoint.rstrip("/"))


def _account_url(connection_string: str | None) -> str:
    pairs = (part.partition("=") for part in (connection_string or "").split(";"))
    said = {name.strip().lower(): value for name, _, value in pairs}
    if "blobendpoint" in said or "accountname" not in said:
        return said.get("blobendpoint", "")
    protocol = said.get("defaultendpointsprotocol", "https")
    return (
        f"{protocol}://{said['accountname']}.blob.{said.get('endpointsuffix', 'core.windows.net')}"
    )
