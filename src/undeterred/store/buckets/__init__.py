"""Checkpoints and artifacts on S3, GCS and Azure. fsspec is imported only when one is reached."""
