from services.postgres import catalog_in_postgres, postgres, use_new_database  # noqa: F401
from store_contract import reached_by, served, server_in_thread  # noqa: F401
