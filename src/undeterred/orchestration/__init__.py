"""Submit experiments, and supervise them: one process for each, which keeps nothing of its own."""
