"""Statistics and reports from the answers of a reader study."""
