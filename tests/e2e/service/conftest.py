from quick.service.conftest import run, served, server_in_thread  # noqa: F401
