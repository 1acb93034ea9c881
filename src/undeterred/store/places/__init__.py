"""Files outside the catalog: checkpoints, artifacts and snapshots, in folders or buckets."""
