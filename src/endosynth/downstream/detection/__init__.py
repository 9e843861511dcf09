"""Object detection as a downstream task: ground truth, dense heads, decoding and COCO metrics."""
