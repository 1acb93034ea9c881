"""Files in folders and buckets, and snapshots of code. It has no SQL."""
