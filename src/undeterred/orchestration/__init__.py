"""Submit experiments, and supervise each from one process whose state is all in the store."""
