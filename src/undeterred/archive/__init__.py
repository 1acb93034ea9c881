"""Archives, which carry whole experiments from one store to another."""
