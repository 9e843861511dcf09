"""Turning the data, the device, a time budget and the user's settings into a plan with fixed counts."""
