"""The methods: checks, algorithm and result type, a folder each."""
