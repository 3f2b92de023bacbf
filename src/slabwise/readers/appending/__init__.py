"""Adding new data to a store."""
