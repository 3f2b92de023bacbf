"""The only importer of Zarr: layouts, atomic writes, checksums and slab sources."""
