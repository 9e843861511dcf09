"""Tensor names in training checkpoints: format version 1 to 2."""

# Each entry is (regular expression, replacement).
TENSOR_RENAMES = (
    (r"^averaged\.", "ema_model."),
    (r"^companions\.", "auxiliary_modules."),
    (r"^optimiser\.", "optimizer."),
)
