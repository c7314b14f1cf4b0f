"""What a snapshot holds, and how each part is saved and restored."""
