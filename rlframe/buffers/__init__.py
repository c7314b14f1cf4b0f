"""Replay buffers: their size, their compressed images, and their files on disk."""
