"""Metrics that compare the distribution of generated images with that of real frames."""
