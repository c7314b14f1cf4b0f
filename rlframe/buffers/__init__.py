"""Replay buffers: how large they are and what they hold."""
