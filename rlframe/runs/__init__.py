"""A run on disk: its identity, folder, lock, status and atomic storage. No module here imports torch."""
