from quick.cli.conftest import run  # noqa: F401
from store_contract import served, server_in_thread  # noqa: F401
