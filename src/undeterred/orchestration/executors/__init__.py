"""Where trials run: on this machine, on Ray or on Slurm."""
