"""Detection of text that a recorder burned into a frame."""
