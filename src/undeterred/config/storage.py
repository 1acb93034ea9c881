"""Where checkpoints go, and how many of them are kept."""

import posixpath
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from undeterred.config.problems import Problem
from undeterred.config.section import Count, Ignored, Section, Text, read_variant

_REFUSED = {"hdfs": "use shared_fs with a mounted folder"}


class _Retention(Section):
    save_experiment_best: Count = Field(
        0, description="How many of the experiment's best checkpoints to keep."
    )
    save_trial_best: Count = Field(1, description="How many of each trial's best to keep.")
    save_trial_latest: Count = Field(1, description="How many of each trial's latest to keep.")


class DefaultStorage(_Retention):
    """Checkpoints in the store's own folder."""

    type: None = Field(None, description="Leave it out to use the store's own folder.")


class SharedFsStorage(_Retention):
    """Checkpoints in a folder that every machine can reach."""

    type: Literal["shared_fs"] = "shared_fs"
    host_path: Text = Field(description="The shared folder.")
    storage_path: str | None = Field(None, description="A folder inside host_path to use.")
    propagation: Annotated[str, Ignored.CONTAINER] = "rprivate"
    container_path: Annotated[str | None, Ignored.CONTAINER] = None
    checkpoint_path: Annotated[str | None, Ignored.OBSOLETE] = None
    tensorboard_path: Annotated[str | None, Ignored.OBSOLETE] = None

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        host, storage = written.get("host_path"), written.get("storage_path")
        if isinstance(host, str) and isinstance(storage, str):
            folder = PurePosixPath(posixpath.normpath(posixpath.join(host, storage)))
            if not folder.is_relative_to(posixpath.normpath(host)):
                yield Problem(("storage_path",), f"must lie inside host_path ({host})")


class DirectoryStorage(_Retention):
    """Checkpoints in a folder."""

    type: Literal["directory"] = "directory"
    container_path: Text = Field(description="The folder.")


class _Bucket(_Retention):
    bucket: Text = Field(description="The bucket's name.")
    prefix: str | None = Field(None, description="A path inside the bucket.")


class S3Storage(_Bucket):
    """Checkpoints in Amazon S3, or a service that speaks its protocol."""

    type: Literal["s3"] = "s3"
    endpoint_url: str | None = Field(None, description="The address of a service other than AWS.")
    access_key: str | None = Field(None, repr=False, description="The access key's id.")
    secret_key: str | None = Field(None, repr=False, description="The secret access key.")


class GcsStorage(_Bucket):
    """Checkpoints in Google Cloud Storage."""

    type: Literal["gcs"] = "gcs"


class AzureStorage(_Retention):
    """Checkpoints in Azure Blob Storage."""

    type: Literal["azure"] = "azure"
    container: Text = Field(description="The blob container's name.")
    connection_string: str | None = Field(
        None, repr=False, description="The account and its key, in place of account_url."
    )
    account_url: str | None = Field(None, description="The storage account's address.")
    credential: str | None = Field(None, repr=False, description="The key for account_url.")

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        if ("connection_string" in written) == ("account_url" in written):
            yield Problem((), "must have exactly one of connection_string or account_url")


CheckpointStorage = (
    SharedFsStorage | DirectoryStorage | S3Storage | GcsStorage | AzureStorage | DefaultStorage
)


def read_storage(written: Any) -> Section:
    return read_variant(written, "type", get_args(CheckpointStorage), _REFUSED)
