"""Start a trial's processes: the fork server, and the launchers that an entrypoint can name."""
