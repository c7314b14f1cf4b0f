"""TensorBoard, progress.csv, the monitor file and W&B, and cutting them back on a resume."""
