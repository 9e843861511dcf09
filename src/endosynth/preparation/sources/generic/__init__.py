"""General-purpose layouts: plain directories, tables, COCO, YOLO and prepared endosynth datasets."""
