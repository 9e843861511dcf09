"""Search for duplicate and overlapping images: descriptors, candidate retrieval and geometric verification."""
