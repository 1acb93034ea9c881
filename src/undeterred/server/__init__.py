"""The REST API and the web pages, in one process. `undeterred serve` runs them."""
