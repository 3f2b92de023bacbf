"""PARAFAC2: CP for slices whose rows differ in number, or do not line up."""
