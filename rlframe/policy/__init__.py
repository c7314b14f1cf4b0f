"""Saved policies: their files, the Agent that `rlframe.load` returns, and playing episodes."""
