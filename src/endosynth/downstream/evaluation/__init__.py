"""Test predictions as files: those that a comparison writes, and those of models that were trained elsewhere."""
