from store_contract import reached_by, served, server_in_thread  # noqa: F401
