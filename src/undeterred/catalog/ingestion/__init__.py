"""Apply journals to the catalog."""
