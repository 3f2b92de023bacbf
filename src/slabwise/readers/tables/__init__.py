"""Tables: CSV, Parquet and DataFrames, read as columns of ids and columns of numbers."""
