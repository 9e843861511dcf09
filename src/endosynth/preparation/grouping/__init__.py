"""Grouping of frames that must be in the same split, because they may show the same patient."""
