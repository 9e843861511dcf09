"""Training one downstream model on a mix of real and generated images."""
