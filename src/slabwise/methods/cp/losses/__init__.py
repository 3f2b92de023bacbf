"""How far a model lies from the data."""
