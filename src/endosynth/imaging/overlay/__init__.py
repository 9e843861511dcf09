"""Detection of what a recorder adds to the endoscopic view: bars, inset pictures, icons and text."""
