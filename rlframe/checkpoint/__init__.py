"""What a checkpoint holds, and how each part comes back."""
