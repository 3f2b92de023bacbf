"""Networks: from arrays, OpenCRF text, or tables of nodes and edges."""
