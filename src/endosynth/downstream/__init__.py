"""Downstream classifiers, segmenters and detectors, and their comparison with and without synthetic images."""
