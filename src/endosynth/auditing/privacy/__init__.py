"""Checks for copies and memorization of real frames."""
