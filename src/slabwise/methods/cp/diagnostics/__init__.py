"""A fitted model set against data, or against other models."""
