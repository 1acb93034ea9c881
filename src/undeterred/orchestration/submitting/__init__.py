"""Make an experiment: from a config and a folder, or from an earlier trial."""
