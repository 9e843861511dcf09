"""The `annotate` command: segmentation masks from Segment Anything (SAM) or from a segmenter."""
