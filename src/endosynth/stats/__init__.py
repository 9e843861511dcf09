"""Confidence intervals, hypothesis tests and distribution metrics, as pure functions of arrays."""
