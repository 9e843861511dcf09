"""Filters that flag low-quality frames: fixed rules, or a classifier trained on examples."""
