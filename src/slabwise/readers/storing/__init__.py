"""What a reader found, written as a new store."""
