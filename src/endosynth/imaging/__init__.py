"""Pixel-level operations: resizing, field-of-view detection, inpainting, text detection and watermarks."""
