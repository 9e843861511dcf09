"""The commands that plan a study and run its stages: train, generate, audit, compare and report."""
