"""Saving, loading and applying trained downstream models."""
