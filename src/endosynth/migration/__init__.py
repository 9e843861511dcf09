"""Pure functions that convert the content of format version 1 files to format version 2 when they are read."""
