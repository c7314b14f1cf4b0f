"""A run's logs: TensorBoard, CSV files, evaluations.npz and W&B, and rewinding them on a resume."""
