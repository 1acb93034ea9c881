"""Start a trial's processes: the executor, and the launchers that an entrypoint can name."""
