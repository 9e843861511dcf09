"""Readers of input dataset layouts. To add a layout, see `registry.register_layout`."""
