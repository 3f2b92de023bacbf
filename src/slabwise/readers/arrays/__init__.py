"""Array files, each read by its own library: NumPy, MATLAB, HDF5, NetCDF and Zarr."""
