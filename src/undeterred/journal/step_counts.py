"""Where a run's default steps stand, so that a later attempt can take them up."""
