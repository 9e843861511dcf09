"""Generators that transform real images and train no network: `pseudosynthetic` and `copy-paste`."""
