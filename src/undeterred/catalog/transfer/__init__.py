"""Copy whole experiments between catalogs, by walking the schema. `archive` builds on this."""
