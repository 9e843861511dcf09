"""The dataset format, provenance, leakage checks, tensor loading and the phantom dataset."""
