"""Transitions as data: their file formats, and bringing them into a replay buffer."""
