"""Reading and writing files: atomic writes, versioned records, output directories, images, videos and tables."""
