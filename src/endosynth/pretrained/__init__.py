"""Frozen pretrained networks, their loading, and the on-disk feature cache."""
