"""A run on disk: identity, folder, lock, status and atomic storage. Nothing here imports torch."""
