"""The reads of least squares: MTTKRPs of dense and of sparse slabs."""
