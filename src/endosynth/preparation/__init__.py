"""Conversion of raw data into a dataset: reading, cleaning, quality filtering, grouping and splitting."""
