"""All that a running trial sees of its store."""
