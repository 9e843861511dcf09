"""Generating a dataset from a trained model."""
