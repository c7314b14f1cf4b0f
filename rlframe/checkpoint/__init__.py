"""What a checkpoint holds, and how each part is saved and restored. Start reading at `state.py`."""
