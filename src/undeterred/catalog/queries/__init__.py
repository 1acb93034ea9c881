"""Finding trials and experiments: the filter language, its SQL, and pages of results."""
