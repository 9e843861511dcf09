"""The audit of generated images: realism, copies of real frames, image defects and label consistency."""
