"""What differs between S3, GCS and Azure: the options of each one's fsspec file system."""

import contextlib
import errno
import importlib
import os
import urllib.parse
from typing import Any

from undeterred.storage.buckets.address import Address
from undeterred.storage.buckets.keys import Keys
from undeterred.system import extras, forks

PART_BYTES = 16 * 2**20
# For a small first request, so that a server that has stalled holds nobody up for minutes.
ANSWER_SECONDS = 20.0

_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "az": ("adlfs", "azure")}
# Enough for one lost part not to cost a whole file. Waiting out an outage is the caller's choice.
_TRIES = 2
# By name, since only one of the libraries need be installed.
_REFUSALS = {
    *("PermissionError", "ValueError", "TypeError", "ImportError"),
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"),
    *("DefaultCredentialsError", "ClientAuthenticationError"),
}


def require(address: Address) -> None:
    library, extra = _LIBRARIES[address.scheme]
    extras.require(library, f"Storage at {address.scheme}://", extra)


def connect(address: Address, keys: Keys) -> Any:
    """Return the file system. fsspec keeps one for each set of options, in each process."""
    with forks.held_off:
        library = importlib.import_module(_LIBRARIES[address.scheme][0])
    shared = {"use_listings_cache": False}
    if address.scheme == "az":
        return library.AzureBlobFileSystem(**shared, **_azure_options(address, keys))
    if address.scheme == "gs":
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else None
        # The class that the package exports is experimental, and speaks gRPC, which cannot fork.
        system = library.core.GCSFileSystem(**shared, token=token)
    else:
        system = library.S3FileSystem(**shared, **_s3_options(address, keys))
    system.retries = _TRIES
    return system


def upload_options(address: Address, size: int) -> dict[str, Any]:
    if address.scheme == "az":
        return {"max_concurrency": 4}
    return {"chunksize": max(PART_BYTES, size // 9_999)} if address.scheme == "s3" else {}


def abort_uploads(system: Any, address: Address) -> None:
    """Abort unfinished uploads, whose parts S3 alone would keep, and bill, for ever."""
    if address.scheme != "s3":
        return
    within = {"Bucket": address.bucket, "Prefix": address.path}
    with contextlib.suppress(PermissionError):  # A policy may allow only objects.
        found = system.call_s3("list_multipart_uploads", **within, timeout=ANSWER_SECONDS)
        for upload in found.get("Uploads", []):
            if f"{upload['Key']}/".startswith(f"{address.path}/"):
                with contextlib.suppress(FileNotFoundError):  # It has just ended.
                    system.abort_mpu(address.bucket, upload["Key"], upload["UploadId"])


def is_refusal(error: Exception) -> bool:
    """Whether an error is permanent, so that a retry would only get it again."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return (
        status in (400, 401, 403, 404)
        or getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.EMSGSIZE, errno.ENOSYS)
        or any(kind.__name__ in _REFUSALS for kind in type(error).__mro__)
        or str(error).startswith("Forbidden")  # gcsfs has no class for it.
    )


def _s3_options(address: Address, keys: Keys) -> dict[str, Any]:
    return {
        "endpoint_url": address.endpoint or None,
        "key": keys.get("access_key"),
        "secret": keys.get("secret_key"),
        "max_concurrency": 4,
        "config_kwargs": {
            "retries": {"mode": "standard", "total_max_attempts": _TRIES},
            "read_timeout": 60,
            # Many other services refuse AWS's newer checksums, and every file is read back.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
    }


def _azure_options(address: Address, keys: Keys) -> dict[str, Any]:
    if "connection_string" in keys:
        return {"connection_string": keys["connection_string"]}
    if not address.endpoint:
        return {"anon": False}
    url = urllib.parse.urlsplit(address.endpoint)
    account = url.path.strip("/") or url.netloc.partition(".")[0]
    if not (credential := keys.get("credential")):
        return {"anon": False, "account_name": account, "account_host": url.netloc + url.path}
    # Only in a connection string does adlfs take a whole address.
    if "sig=" in credential:
        login = f"SharedAccessSignature={credential.removeprefix('?')}"
    else:
        login = f"AccountName={account};AccountKey={credential}"
    return {"connection_string": f"BlobEndpoint={address.endpoint};{login}"}
