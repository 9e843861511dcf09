"""Layouts of specific public datasets, as their authors distribute them."""
