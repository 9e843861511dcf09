"""Downstream network architectures and their registry."""
