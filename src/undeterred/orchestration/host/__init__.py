"""What a machine gives a trial: slots, packages, paths to data, and a way to start."""
