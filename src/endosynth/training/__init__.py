"""The training loop, checkpoints, devices, distributed execution and random number generators."""
