"""Whether a writer still runs, and what keeps forks and Ctrl-C from harming it."""
