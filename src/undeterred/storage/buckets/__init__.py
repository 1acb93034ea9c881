"""Checkpoints and artifacts on S3, GCS and Azure. fsspec is imported only when one is reached."""

SCHEMES = {"s3": "s3", "gcs": "gs", "azure": "az"}  # By `checkpoint_storage.type`.
PREFIXES = tuple(f"{scheme}://" for scheme in SCHEMES.values())
