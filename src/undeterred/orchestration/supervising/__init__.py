"""Run an experiment: its supervisor, and the parts that only a supervisor uses."""
