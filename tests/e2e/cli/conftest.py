from quick.cli.conftest import reached_by, run, served, server_in_thread  # noqa: F401
