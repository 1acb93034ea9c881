"""Processes, locks, durable writes, retries, masking and GPUs."""
