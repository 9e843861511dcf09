"""Matplotlib charts, returned as data URIs for self-contained pages."""
