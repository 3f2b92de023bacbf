"""Users' files and objects, turned into a store or a slab source."""
