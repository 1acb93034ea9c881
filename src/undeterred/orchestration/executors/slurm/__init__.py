"""Run trials in Slurm's jobs. Their nodes need the store's folder, and no way back by network."""
